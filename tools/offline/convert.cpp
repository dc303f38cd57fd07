#include "tools/offline/convert.h"

#include <algorithm>

#include <reshard/connection.h>

#include "backends/checkpoints/output/config.h"
#include "backends/checkpoints/safetensors/file_sink.h"
#include "interface/support/fail.h"
#include "resharder/plan/proof.h"
#include "resharder/transforms/transform_plan.h"

namespace reshard {
namespace {

// What is assembled at a time, over all ranks. It should still be in the cache when it is written.
constexpr std::int64_t kGroupBytes = std::int64_t{8} << 20;
constexpr std::int64_t kMinSlabBytes = std::int64_t{256} << 10;

}  // namespace

void convert(const StoredModel& model, const LayoutSpec& spec, const Layout& target, const Destination& destination,
             bool power_of_two_scales, const ProgressCallback& progress) {
  checkpoints::Naming naming = naming_for(model, spec, target);
  // The connection proves the slabs. This proves the files that they go into, and fails before any exists.
  static_cast<void>(prove(TensorIndex(transformed_layout(model.layout(), target)), TensorIndex(target), {}));

  const std::int64_t slab_bytes = std::max(kMinSlabBytes, kGroupBytes / target.ranks());
  const checkpoints::Slabs slabs = checkpoints::cut_into_slabs(target, slab_bytes);
  const std::int64_t total = total_bytes(slabs.layout);
  std::int64_t done = 0;
  const auto count = [&](std::int64_t bytes) { progress(done += bytes, total); };

  const auto output = start_output(destination, model, spec, target, power_of_two_scales);
  naming.copied = output->copied();
  std::vector<std::unique_ptr<Sink>> sinks;
  sinks.reserve(target.ranks());
  for (int rank = 0; rank < target.ranks(); ++rank) {
    sinks.push_back(std::make_unique<checkpoints::FileSink>(
        slabs, rank, checkpoints::RankWriter(output->draft(), target, rank, naming), count));
  }
  const std::vector<std::unique_ptr<ShardSource>> sources = model.sources();
  // Where an adapter changes matrices that were quantised already, their new scales must fit the config too.
  power_of_two_scales = power_of_two_scales || (!checkpoints::block_scales(model.layout()).empty() &&
                                                checkpoints::has_power_of_two_scales(model.checkpoint().config));
  Connection(ProcessGroup::alone(), pointers_to(sources), pointers_to(sinks),
             {.group_bytes = slab_bytes, .digest = false, .power_of_two_scales = power_of_two_scales})
      .update(0);
  output->commit();
}

}  // namespace reshard
