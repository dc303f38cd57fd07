#include "resharder/transforms/transform.h"

#include "interface/block_fp8.h"
#include "interface/lora.h"
#include "resharder/transforms/passes.h"

namespace reshard::transforms {
namespace {

bool has_suffix(const Layout& layout, std::string_view suffix) {
  return std::ranges::any_of(layout.tensors(), [&](const Tensor& tensor) { return tensor.name.ends_with(suffix); });
}

}  // namespace

std::unique_ptr<Pipeline> transform(const Layout& source, const Layout& target, const RankPlacement& placement,
                                    int process, std::span<ShardSource* const> origins, Request request) {
  const bool from_fp8 = has_suffix(source, fp8::kScaleSuffix);
  const bool to_fp8 = has_suffix(target, fp8::kScaleSuffix);
  const bool adapted = has_suffix(source, lora::kA) || has_suffix(source, lora::kB) || has_suffix(source, lora::kScale);
  if (!from_fp8 && !to_fp8 && !adapted) return nullptr;

  auto pipeline = std::make_unique<Pipeline>(source, request.only, placement, process, origins, request.threads,
                                             std::move(request.gpu_device));
  const TensorsByName wanted(target);
  if (from_fp8) dequantize(*pipeline, wanted);
  if (adapted) merge_adapters(*pipeline, wanted);
  if (to_fp8) quantize(*pipeline, wanted, request.power_of_two_scales);
  if (pipeline->layout() == source) return nullptr;
  pipeline->open();
  return pipeline;
}

Layout transformed_layout(const Layout& source, const Layout& target) {
  // As a process sees it that has no rank.
  const RankPlacement placement = RankPlacement::separate(source.ranks(), target.ranks(), 1, 1);
  const std::unique_ptr<Pipeline> pipeline = transform(source, target, placement, 1, {}, {});
  return pipeline ? pipeline->layout() : source;
}

}  // namespace reshard::transforms
