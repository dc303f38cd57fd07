#include "tools/offline/inspect.h"

#include <algorithm>

#include <reshard/error.h>

#include "api/stored_model.h"
#include "backends/checkpoints/safetensors/engine_shards.h"
#include "backends/devices/cpu/cpu_device.h"
#include "interface/digest.h"
#include "interface/layout/interleave.h"
#include "interface/layout/tensor_index.h"
#include "interface/support/host.h"
#include "resharder/digest/replica_check.h"
#include "resharder/transforms/transform_plan.h"

namespace reshard {
namespace {

std::vector<TensorSummary> summarize(const Layout& layout) {
  const TensorIndex tensor_index(layout);
  const std::vector<DType> types = stored_types(layout);
  std::vector<TensorSummary> summaries;
  for (int number = 0; number < std::ssize(types); ++number) {
    const Tensor& tensor = layout.tensors()[number];
    const std::span<const TensorIndex::Region> regions = tensor_index.regions_of(number);
    TensorSummary summary{tensor, types[number], std::ssize(regions), {}};
    for (const TensorIndex::Region& region : regions) {
      summary.replicas = std::max<std::int64_t>(summary.replicas, std::ssize(region.replicas));
    }
    for (int axis = 0; axis < std::ssize(tensor.shape); ++axis) {
      const auto is_cut = [&](const TensorIndex::Region& region) {
        return bounds_of(region.box, tensor_index.tables().interleave_of(number))[axis].size() < tensor.shape[axis];
      };
      if (std::ranges::any_of(regions, is_cut)) summary.axes.push_back(axis);
    }
    summaries.push_back(std::move(summary));
  }
  return summaries;
}

constexpr int kMaxReadingThreads = 8;

/// Throws InputError if replicas differ, or a file is damaged.
std::optional<Digest> read_weights(const checkpoints::Checkpoint& checkpoint, const InspectOptions& options) {
  // From a layout to itself, only addends need a transform, and they need no workspace.
  const RankPlacement placement = RankPlacement::colocated(checkpoint.layout.ranks(), checkpoint.layout.ranks(), 1);
  const std::optional<TransformPlan> plan = plan_transforms(checkpoint.layout, checkpoint.layout, placement, 0);
  const TensorIndex tensor_index(plan ? plan->layout : checkpoint.layout);
  const LocalRanks local(tensor_index.layout(), placement.source_process, 0, 0);
  std::vector<std::unique_ptr<ReadableSource>> sources;
  std::vector<Location> locations;
  for (const auto& [rank, buffers] : local.ranks()) {
    const ReadableSource& source = *sources.emplace_back(checkpoint.source(rank));
    for (std::size_t index = 0; index < buffers.local_buffers.size(); ++index) {
      locations.push_back({.source = &source, .index = index});
    }
  }
  for (std::size_t index = 0; plan && index < plan->computed.size(); ++index) {
    locations[plan->computed[index].number] = {.computed = &plan->computed[index]};
  }
  CpuDevice device{std::clamp(static_cast<int>(allowed_cores().size()), 1, kMaxReadingThreads)};

  try {
    const ProcessGroup group = ProcessGroup::alone();
    Collective collective(control_of(group), Seconds(1));
    if (options.compare_replicas) ReplicaCheck(tensor_index, local).run(device, locations, collective);
  } catch (const InputError&) {
    checkpoint.confirm();  // A damaged or changed file is the better explanation.
    throw;
  }
  if (!options.digest) return std::nullopt;

  DigestScan scan(local, [&](const DigestScan::Item& item) {
    return item.slice != nullptr && tensor_index.find(item.rank, item.row, *item.slice).replica == 0;
  });
  scan.run(device, locations);
  Digest digest;
  for (std::size_t item = 0; item < scan.items().size(); ++item) digest += scan.digest_of(item);
  return digest;
}

}  // namespace

Inspection inspect(const checkpoints::Checkpoint& checkpoint, const std::filesystem::path& folder,
                   const InspectOptions& options) {
  Inspection inspection;
  inspection.tensors = summarize(checkpoint.layout);
  if (checkpoint.format == checkpoints::kEngineShardsFormat)
    inspection.spec = checkpoints::read_shard_spec(checkpoint.folder);
  try {
    const StoredModel model(checkpoint, {folder});
    inspection.checked_against_config = model.is_of_known_family();
    inspection.unexpected = model.unexpected();
    const auto digest = options.digest || options.compare_replicas ? read_weights(checkpoint, options) : std::nullopt;
    checkpoint.confirm();
    inspection.digest = digest;
  } catch (const InputError& error) {
    inspection.problem = error.what();
  }
  return inspection;
}

}  // namespace reshard
