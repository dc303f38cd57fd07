#include "backends/engines/hf.h"

#include <string>
#include <unordered_map>

#include "interface/layout/builder.h"
#include "interface/quant_scheme.h"

namespace reshard::hf {
namespace {

/// Equal for tensors that belong together. SGLang fuses MLA's two down projections only if they come
/// in one call, and silently drops them otherwise; and a quantised weight is of no use without its scales.
std::string bundle_of(std::string name) {
  constexpr std::string_view kKvDown = ".kv_a_proj_with_mqa.";
  if (name.ends_with(kBlockFp8.scale_suffix)) name.resize(name.size() - kBlockFp8.scale_suffix.size());
  if (const std::size_t at = name.find(kKvDown); at != std::string::npos)
    name.replace(at, kKvDown.size(), ".q_a_proj.");
  return name;
}

}  // namespace

Layout layout(std::span<const Tensor> tensors, std::span<const DType> types, Delivery delivery) {
  std::vector<std::vector<std::size_t>> bundles;
  std::unordered_map<std::string, std::size_t> places;
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    const auto [place, is_new] = places.try_emplace(bundle_of(tensors[index].name), bundles.size());
    if (is_new) bundles.emplace_back();
    bundles[place->second].push_back(index);
  }

  LayoutBuilder builder(1);
  for (const std::vector<std::size_t>& bundle : bundles) {
    for (const std::size_t index : bundle) {
      Buffer buffer = Buffer::holding(tensors[index], whole(tensors[index].shape), types[index]);
      buffer.delivery = delivery;
      buffer.with_previous = delivery == Delivery::tensors && index != bundle.front();
      builder.add_buffer(buffer, {0});
    }
  }
  return std::move(builder).build();
}

}  // namespace reshard::hf
