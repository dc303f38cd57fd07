#include "backends/models/model.h"

#include <algorithm>
#include <bit>
#include <utility>

#include <fmt/format.h>

#include "backends/models/expansion.h"
#include "backends/models/language/walk.h"
#include "interface/layout/casts.h"
#include "interface/layout/geometry.h"
#include "interface/layout/tables.h"
#include "interface/support/fail.h"

namespace reshard {
namespace {

using language::Entry;
using language::Scope;

// DeepSeek-V3 has one. Each takes a copy of the embedding and of the head.
constexpr std::int64_t kMaxMtpLayers = 64;

void fill_in(Json& config, const Json& defaults) {
  for (const auto& item : defaults.items()) {
    Json& value = config[item.key()];
    if (value.is_null()) {
      value = item.value();
    } else if (value.is_object() && item.value().is_object()) {
      fill_in(value, item.value());
    }
  }
}

std::int64_t count_mtp_layers(const Expansion& expansion) {
  if (!expansion.family.has_mtp()) return 0;
  std::int64_t count = expansion.variant.mtp_layers.value_or(0);
  if (!expansion.variant.mtp_layers && expansion.variant.stored) {
    language::Environment environment = expansion.environment();
    const language::Definition& family = *expansion.family.definition;
    for (; count <= kMaxMtpLayers; ++count) {
      environment.facts["mtp_layer"] = language::Value(count);
      if (!expansion.variant.stored(Scope::of(environment, family)->text(family.mtp))) break;
    }
  }
  if (count > kMaxMtpLayers) {
    fail("the model of {} is stored with {} MTP layers, and the limit is {}", expansion.config.origin(), count,
         kMaxMtpLayers);
  }
  return count;
}

/// Lists the hub's tensors.
class WeightWalk : public language::Walk {
 public:
  WeightWalk(Expansion& expansion, std::vector<Weight>& weights) : expansion_(expansion), weights_(weights) {}

  void run() {
    Dimensions& sizes = expansion_.dimensions;
    sizes.mtp_layers = count_mtp_layers(expansion_);
    const language::Environment environment = expansion_.environment();
    const Scope::Pointer scope = Scope::of(environment, *expansion_.family.definition);
    sizes.layers = scope->size(scope->named("layers"));
    sizes.vocabulary = scope->size(scope->named("vocabulary"));
    sizes.heads = scope->size(scope->named("heads"));
    sizes.kv_heads = scope->size(scope->named("kv_heads"), 0);
    sizes.experts = scope->size(scope->named("experts"), 0);
    sizes.tied_head = scope->flag(scope->named("tied"));
    if (std::max(sizes.layers, sizes.experts) > language::kMaxEntries) refuse_size(scope->named("layers")->place);
    walk_block("model", *scope);
    if (weights_.empty()) fail("family '{}': blocks.model must give a tensor", expansion_.family.model_type);
  }

 private:
  void visit(const Entry& entry, const Scope& scope) override {
    if (entry.kind == Entry::Kind::parameter) fail("{}: a 'parameter' belongs under vllm or sglang", entry.place);
    if (entry.kind == Entry::Kind::view) return;
    const std::string name = scope.on_hub(scope.text(entry.hub));
    const auto whole_name = [&](const language::Field& field) {
      scope.make_special();
      return language::with_star(scope.on_hub(scope.text(field)), "weight");
    };
    if (entry.kind == Entry::Kind::copy) {
      expansion_.copies.emplace(whole_name(entry.copy_of), whole_name(entry.hub));
      return;
    }

    Weight weight{.tensor = {language::with_star(name, "weight"), {}},
                  .layer = layer_,
                  .expert = expert_,
                  .tp_axis = entry.tp,
                  .heads = entry.heads ? scope.size(entry.heads) : 0,
                  .fp8 = entry.fp8,
                  .fp32 = entry.fp32,
                  .buffer = entry.buffer,
                  .padded = entry.padded};
    language::require_plain(weight.tensor.name, entry.hub->place);
    Shape& shape = weight.tensor.shape;
    for (const language::Field& size : entry.shape) shape.push_back(scope.size(size));
    within(expansion_.config.origin(), [&] { return within(entry.place, [&] { return element_count(shape); }); });
    if (weight.heads > 0 && shape[*entry.tp] % weight.heads != 0) {
      fail("{}: {} has the shape {}, which is not that of {} heads; correct 'heads' or 'tp'", entry.place, name,
           to_string(shape), weight.heads);
    }
    if (entry.tied_to && expansion_.dimensions.tied_head) {
      expansion_.aliases.emplace(weight.tensor.name, whole_name(entry.tied_to));
    } else {
      add(entry, weight);
    }

    if (!scope.flag(entry.bias)) return;
    if (!language::has_star(name) || shape.empty())
      fail("{}: with a 'bias', it needs an axis and a name that ends in .*", entry.place);
    weight.tensor = {language::with_star(name, "bias"), {shape.front()}};
    weight.fp8 = false;
    // Where columns are cut, the bias is added once, after the ranks' sum.
    if (weight.tp_axis != 0U) weight.tp_axis.reset();
    add(entry, std::move(weight));
  }

  /// Unless the first round depends on the counter, the others are copies of it.
  void repeat(const Entry& group, const Scope& outside, std::int64_t count) override {
    const std::pair around(layer_, expert_);
    const std::size_t begin = weights_.size();
    std::size_t end = begin;
    Scope::Pointer model;
    for (std::int64_t round = 0; round < count; ++round) {
      const Scope::Pointer scope = outside.enter(group, round);
      const std::string prefix = scope->on_hub("");
      if (group.counter == "expert") {
        if (layer_ == Weight::kNone) fail("{}: experts must be within a group that counts 'layer'", group.place);
        expert_ = static_cast<int>(round);
      }
      if (group.counter == "layer") {
        outside.make_special();
        layer_ = static_cast<int>(expansion_.layers.size());
        expansion_.layers.push_back(prefix);
      }
      if (round > 0 && !model->is_special()) {
        take_step(group, outside);
        copy_round(group, begin, end, model->on_hub("").size(), prefix);
        continue;
      }
      walk_inside(group, *scope);
      if (round > 0) continue;
      model = scope;
      end = weights_.size();
      if (std::max<std::int64_t>(std::ssize(weights_) - begin, 1) * count > language::kMaxEntries)
        refuse_size(group.place);
    }
    std::tie(layer_, expert_) = around;
  }

  void copy_round(const Entry& group, std::size_t begin, std::size_t end, std::size_t cut, const std::string& prefix) {
    for (std::size_t place = begin; place < end; ++place) {
      Weight weight = weights_[place];
      weight.tensor.name.replace(0, cut, prefix);
      weight.layer = layer_;
      if (group.counter == "expert") weight.expert = expert_;
      add(group, std::move(weight));
    }
  }

  void add(const Entry& entry, Weight weight) {
    if (std::ssize(weights_) == language::kMaxEntries) refuse_size(entry.place);
    weights_.push_back(std::move(weight));
  }

  [[noreturn]] void refuse_size(std::string_view place) const {
    fail("{}: {} layers of {} experts exceed the limit of {} tensors; check the counts ({})",
         expansion_.config.origin(), expansion_.dimensions.layers, expansion_.dimensions.experts, language::kMaxEntries,
         place);
  }

  Expansion& expansion_;
  std::vector<Weight>& weights_;
  int layer_ = Weight::kNone;
  int expert_ = Weight::kNone;
};

const Family& required_family(const Config& config) {
  if (const Family* family = find_family(config)) return *family;
  fail(
      "{}: the model_type is '{}', and this needs one of {}, or a family from RESHARD_FAMILIES. "
      "Without one, any checkpoint but Megatron's still converts to hf, which engines load",
      config.origin(), config.text("model_type"), fmt::join(family_names(), ", "));
}

/// The slot of `places` that has the weight `name`, or else the empty one for it.
std::size_t slot_of(std::string_view name, std::span<const int> places, std::span<const Weight> weights) {
  const std::size_t mask = places.size() - 1;
  std::size_t slot = std::hash<std::string_view>()(name) & mask;
  while (places[slot] >= 0 && weights[places[slot]].tensor.name != name) slot = (slot + 1) & mask;
  return slot;
}

}  // namespace

Expansion::Expansion(const Family& described_by, Config described, Variant given)
    : family(described_by), config(std::move(described)), completed(config.json()), variant(std::move(given)) {
  fill_in(completed, family.definition->defaults);
}

language::Environment Expansion::environment() const {
  using language::Value;
  return {config.origin(),
          {family.definition.get()},
          {{"config", Value::of(completed)}, {"mtp_layers", Value(dimensions.mtp_layers)}, {"hybrid", Value(false)}},
          variant.stored};
}

bool ties_head(const Config& config) {
  const Family* family = find_family(config);
  if (family == nullptr) return config.flag("tie_word_embeddings");
  const Expansion expansion(*family, config, {});
  const language::Environment environment = expansion.environment();
  const Scope::Pointer scope = Scope::of(environment, *family->definition);
  return scope->flag(scope->named("tied"));
}

Model::Model(const Config& config, Variant variant) {
  const auto expansion = std::make_shared<Expansion>(required_family(config), config, std::move(variant));
  expansion_ = expansion;
  WeightWalk(*expansion, weights_).run();

  const std::string& type = family().model_type;
  expansion->places.assign(std::bit_ceil(2 * weights_.size() + 1), -1);
  for (std::size_t place = 0; place < weights_.size(); ++place) {
    const std::string& name = weights_[place].tensor.name;
    if (find(name) != nullptr) fail("family '{}' has the tensor {} twice; give each its own name", type, name);
    expansion->places[slot_of(name, expansion->places, weights_)] = static_cast<int>(place);
  }
  const auto weight_named = [&](const std::string& name) {
    const Weight* weight = find(name);
    if (weight == nullptr) fail("family '{}' has {} in 'tied_to' or 'copy_of', but no entry for it", type, name);
    return weight->tensor.name;
  };
  for (auto& [head, embedding] : expansion->aliases) embedding = weight_named(embedding);
  for (const auto& [original, copy] : std::exchange(expansion->copies, {})) {
    expansion->copies.emplace(weight_named(original), copy);
  }
  set_dtype(config.dtype().value_or(DType::bf16));
}

void Model::set_dtype(DType dtype) {
  for (Weight& weight : weights_) {
    if (weight.fp32) {
      weight.dtype = DType::f32;
    } else if (dtype != DType::f8_e4m3 || weight.fp8) {
      weight.dtype = dtype;
    } else if (weight.dtype != DType::f16) {
      weight.dtype = DType::bf16;
    }
  }
}

void Model::adopt_types(const Layout& layout, std::optional<DType> only) {
  const std::vector<DType> types = stored_types(layout);
  for (std::size_t tensor = 0; tensor < types.size(); ++tensor) {
    const std::string& name = layout.tensors()[tensor].name;
    const Weight* weight = find(name);
    if (weight == nullptr || weight->fp32 || weight->tensor.name != name) continue;
    if (!only || types[tensor] == only) weights_[weight - weights_.data()].dtype = types[tensor];
  }
}

const Config& Model::config() const { return expansion_->config; }

const Family& Model::family() const { return expansion_->family; }

const Dimensions& Model::dimensions() const { return expansion_->dimensions; }

std::span<const std::string> Model::layers() const { return expansion_->layers; }

const std::map<std::string, std::string>& Model::aliases() const { return expansion_->aliases; }

const std::multimap<std::string, std::string>& Model::copies() const { return expansion_->copies; }

const Weight* Model::find(std::string_view name) const {
  for (const auto& [head, embedding] : aliases()) {
    if (name != head) continue;
    name = embedding;
    break;
  }
  const int place = expansion_->places[slot_of(name, expansion_->places, weights_)];
  return place < 0 ? nullptr : &weights_[place];
}

DType common_dtype(std::span<const Weight* const> weights) {
  const Weight& first = *weights.front();
  DType common = first.dtype;
  for (const Weight* weight : weights) {
    if (!can_deliver(weight->dtype, first.dtype)) {
      fail("{} is {} and {} is {}, so they cannot share a buffer", first.tensor.name, to_string(first.dtype),
           weight->tensor.name, to_string(weight->dtype));
    }
    if (weight->dtype != common) common = DType::f32;
  }
  return common;
}

std::vector<Tensor> tensors_of(std::span<const Weight* const> weights) {
  std::vector<Tensor> tensors;
  for (const Weight* weight : weights) tensors.push_back(weight->tensor);
  return tensors;
}

}  // namespace reshard
