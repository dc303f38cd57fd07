#include "tools/offline/inspect.h"

#include <algorithm>

#include <reshard/error.h>

#include "api/stored_model.h"
#include "backends/checkpoints/safetensors/engine_shards.h"
#include "interface/layout/tensor_index.h"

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

}  // namespace reshard
