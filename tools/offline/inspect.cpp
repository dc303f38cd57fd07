#include "tools/offline/inspect.h"

#include <algorithm>

#include <reshard/error.h>

#include "api/connect/cores.h"
#include "api/stored_model.h"
#include "backends/checkpoints/safetensors/engine_shards.h"
#include "backends/devices/cpu/cpu_device.h"
#include "interface/digest.h"
#include "interface/layout/tensor_index.h"
#include "resharder/digest/replica_check.h"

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
        return region.box[axis].size() < tensor.shape[axis];
      };
      if (std::ranges::any_of(regions, is_cut)) summary.axes.push_back(axis);
    }
    summaries.push_back(std::move(summary));
  }
  return summaries;
}

constexpr int kMaxReadingThreads = 8;

/// All of a checkpoint's ranks, in this process.
struct OpenRanks {
  explicit OpenRanks(const checkpoints::Checkpoint& checkpoint)
      : tensor_index(checkpoint.layout), local(checkpoint.layout, std::vector<int>(checkpoint.layout.ranks()), 0, 0) {
    for (const auto& [rank, buffers] : local.ranks()) {
      const ReadableSource& source = *sources.emplace_back(checkpoint.source(rank));
      for (std::size_t index = 0; index < buffers.local_buffers.size(); ++index) {
        locations.push_back({.source = &source, .index = index});
      }
    }
  }

  TensorIndex tensor_index;
  LocalRanks local;
  std::vector<std::unique_ptr<ReadableSource>> sources;
  std::vector<Location> locations;
  CpuDevice device{std::clamp(static_cast<int>(allowed_cores().size()), 1, kMaxReadingThreads)};
};

}  // namespace

Inspection inspect(const checkpoints::Checkpoint& checkpoint, const std::filesystem::path& folder) {
  Inspection inspection;
  inspection.tensors = summarize(checkpoint.layout);
  if (checkpoint.format == checkpoints::kEngineShardsFormat)
    inspection.spec = checkpoints::read_shard_spec(checkpoint.folder);
  try {
    const StoredModel model(checkpoint, {folder});
    inspection.checked_against_config = model.is_of_known_family();
    inspection.unexpected = model.unexpected();
  } catch (const InputError& error) {
    inspection.problem = error.what();
  }
  return inspection;
}

Digest digest_of(const checkpoints::Checkpoint& checkpoint) {
  OpenRanks ranks(checkpoint);
  DigestScan scan(ranks.local, [&](const DigestScan::Item& item) {
    return item.slice != nullptr && ranks.tensor_index.find(item.rank, item.row, *item.slice).replica == 0;
  });
  scan.run(ranks.device, ranks.locations);
  checkpoint.confirm();
  Digest digest;
  for (std::size_t item = 0; item < scan.items().size(); ++item) digest += scan.digest_of(item);
  return digest;
}

std::optional<std::string> replicas_problem(const checkpoints::Checkpoint& checkpoint) {
  OpenRanks ranks(checkpoint);
  const ProcessGroup group = ProcessGroup::alone();
  Collective collective(control_of(group), Seconds(1));
  try {
    ReplicaCheck(ranks.tensor_index, ranks.local).run(ranks.device, ranks.locations, collective);
  } catch (const InputError& error) {
    checkpoint.confirm();
    return error.what();
  }
  checkpoint.confirm();
  return std::nullopt;
}

}  // namespace reshard
