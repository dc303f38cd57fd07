#include "api/stored_model.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include <reshard/checkpoint.h>

#include "backends/checkpoints/output/config.h"
#include "backends/engines/hf.h"
#include "backends/models/config_check.h"
#include "backends/models/hub/traits.h"
#include "backends/models/usual_sizes.h"
#include "interface/layout/casts.h"
#include "interface/layout/geometry.h"
#include "interface/quant_scheme.h"
#include "interface/support/fail.h"
#include "resharder/plan/proof.h"

namespace reshard {
namespace {

/// GPTQ, AWQ and other four-bit formats give a family's weights other names and shapes.
bool has_packed_weights(const checkpoints::Checkpoint& checkpoint) {
  return checkpoint.config.has("quantization_config") &&
         std::ranges::any_of(stored_types(checkpoint.layout),
                             [](DType type) { return type == DType::u8 || type == DType::i32; });
}

}  // namespace

StoredModel::StoredModel(const std::filesystem::path& folder, const checkpoints::OpenOptions& options)
    : StoredModel(checkpoints::Checkpoint::open(folder, options), {folder}) {}

StoredModel::StoredModel(checkpoints::Checkpoint checkpoint, std::vector<std::filesystem::path> inputs,
                         std::set<std::string> left_out)
    : checkpoint_(std::move(checkpoint)), inputs_(std::move(inputs)) {
  left_out.insert(checkpoint_.excluded.begin(), checkpoint_.excluded.end());
  if (find_language_model(checkpoint_.config) != nullptr && !has_packed_weights(checkpoint_))
    model_.emplace(checkpoint_.config, variant_of(layout().tensors()));
  within(inputs_.front().string(), [&] {
    prove_complete(TensorIndex(layout()));
    if (model_) check_weights(*model_, layout().tensors(), left_out);
    // Whoever excludes tensors may mean to keep just a part of a model.
    if (!model_ && left_out.empty()) check_usual_sizes(checkpoint_.config, layout().tensors());
  });
}

std::vector<std::unique_ptr<ShardSource>> StoredModel::sources() const {
  std::vector<std::unique_ptr<ShardSource>> sources(layout().ranks());
  for (int rank = 0; rank < layout().ranks(); ++rank) sources[rank] = checkpoint_.source(rank);
  return sources;
}

bool StoredModel::is_quantized() const {
  return checkpoint_.config.has("quantization_config") && checkpoints::may_be_quantized(layout());
}

std::vector<std::string> StoredModel::unexpected() const {
  if (!model_) return {};
  std::unordered_set<std::string_view> expected;
  for (const auto& [original, copy] : model_->copies()) expected.insert(copy);
  for (const Weight& weight : model_->weights()) expected.insert(weight.tensor.name);
  const std::set<std::string> scales = checkpoints::block_scales(layout());
  expected.insert(scales.begin(), scales.end());
  std::vector<std::string> names;
  for (const Tensor& tensor : layout().tensors()) {
    if (!expected.contains(tensor.name)) names.push_back(tensor.name);
  }
  return names;
}

/// With the stored types.
Model StoredModel::model(const LayoutSpec& spec) const {
  Model model = [&] {
    if (model_ && model_->dimensions().mtp_layers == spec.mtp_layers()) return *model_;
    Variant variant = variant_of(layout().tensors());
    variant.mtp_layers = spec.mtp_layers();
    return Model(checkpoint_.config, std::move(variant));
  }();
  model.adopt_types(layout());
  return model;
}

Layout StoredModel::source_layout(const LayoutSpec& spec) const {
  return spec.is_hf() ? target_layout(spec, std::nullopt) : spec.layout(model(spec));
}

std::unordered_set<std::string> StoredModel::quantizable() const {
  if (!model_) {
    fail(
        "{} is of no known family, so there is no telling which of its tensors block FP8 is for; add one with "
        "RESHARD_FAMILIES",
        inputs_.front().string());
  }
  std::unordered_set<std::string> names;
  for (const Weight& weight : model_->weights()) {
    const auto& [name, shape] = weight.tensor;
    // An engine would take them for FP8 too, and find no scales.
    if (shape.size() == 3 && name.find(".experts.") != std::string::npos) {
      fail("{} is a stack of experts, and block FP8 is only for experts that are stored one by one", name);
    }
    if (weight.fp8) names.insert(name);
  }
  return names;
}

Layout StoredModel::target_layout(const LayoutSpec& spec, std::optional<DType> dtype, Delivery delivery) const {
  const bool in_blocks = !checkpoints::block_scales(layout()).empty();
  if (dtype && is_quantized() && !in_blocks) {
    // A cast would round the scales, and leave the weights as they are.
    fail("{} is quantised, and not in block FP8, so it cannot be cast to {}", inputs_.front().string(),
         to_string(*dtype));
  }
  if (in_blocks && dtype == DType::f8_e4m3) dtype.reset();
  if (spec.is_hf()) return hub_layout(dtype, delivery);

  Model cut = model(spec);
  if (const std::optional<DType> usual = checkpoint_.config.dtype()) cut.set_dtype(*usual);
  if (dtype) cut.set_dtype(*dtype);
  if (!dtype && in_blocks) cut.adopt_types(layout(), DType::f8_e4m3);
  return spec.layout(cut, delivery);
}

Layout StoredModel::hub_layout(std::optional<DType> dtype, Delivery delivery) const {
  // The family's tensors come first, in the model's order, so the result does not depend on the trainer.
  const std::span<const Weight> weights = model_ ? model_->weights() : std::span<const Weight>();
  std::unordered_map<std::string_view, std::size_t> places;
  for (const Weight& weight : weights) places.emplace(weight.tensor.name, places.size());
  const std::vector<Tensor>& stored = layout().tensors();
  std::vector<std::pair<std::size_t, std::size_t>> order;
  for (std::size_t index = 0; index < stored.size(); ++index) {
    const auto place = places.find(stored[index].name);
    order.emplace_back(place == places.end() ? weights.size() : place->second, index);
  }
  std::ranges::sort(order);

  const bool quantizes = dtype == DType::f8_e4m3;
  const std::unordered_set<std::string> narrowed = quantizes ? quantizable() : std::unordered_set<std::string>();
  if (quantizes) dtype = checkpoint_.config.dtype() == DType::f16 ? DType::f16 : DType::bf16;
  const std::set<std::string> scales = dtype ? checkpoints::block_scales(layout()) : std::set<std::string>();

  const std::vector<DType> held = stored_types(layout());
  const Fp32Tensors fp32(checkpoint_.config);
  std::vector<Tensor> tensors;
  std::vector<DType> types;
  for (const auto& [place, index] : order) {
    const Tensor& tensor = stored[index];
    if (scales.contains(tensor.name) || checkpoint_.adapter.contains(tensor.name)) continue;
    const bool stays_wide = dtype && held[index] == DType::f32 &&
                            ((place < weights.size() && weights[place].fp32) || fp32.has(tensor.name, *dtype));
    const bool is_cast = is_castable(held[index]) || scales.contains(kBlockFp8.scales_of(tensor).name);
    tensors.push_back(tensor);
    if (narrowed.contains(tensor.name)) {
      tensors.push_back(kBlockFp8.scales_of(tensor));
      types.insert(types.end(), {DType::f8_e4m3, DType::f32});
    } else {
      types.push_back(dtype && is_cast && !stays_wide ? *dtype : held[index]);
    }
  }
  return hf::layout(tensors, types, delivery);
}

std::vector<std::unique_ptr<ShardSource>> open_checkpoint(const std::filesystem::path& folder) try {
  return StoredModel(folder).sources();
} catch (...) {
  rethrow_explained();
}

}  // namespace reshard
