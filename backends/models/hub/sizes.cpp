#include "backends/models/hub/sizes.h"

#include <algorithm>
#include <map>
#include <set>

#include <fmt/format.h>

#include "backends/models/hub/data.h"
#include "interface/layout/geometry.h"
#include "interface/support/text.h"

namespace reshard {
namespace {

using hub::NamePattern;
using Counts = std::set<std::int64_t>;

/// Adds the counts under `key`, in `json` and in the configs within it. Of a list, it adds each and their sum.
void add_counts(const Json& json, const char* key, Counts& counts) {
  for (const auto& item : json.items()) {
    const Json& value = item.value();
    if (value.is_object()) add_counts(value, key, counts);
    if (item.key() != key) continue;
    std::int64_t sum = 0;
    for (const Json& count : value) {
      if (!count.is_number_unsigned() || count.get<std::uint64_t>() > std::uint64_t{1} << 32) continue;
      counts.insert({count.get<std::int64_t>(), sum += count.get<std::int64_t>()});
    }
  }
}

Counts counts_under(const Json& json, std::initializer_list<const char*> keys) {
  Counts counts;
  for (const char* key : keys) add_counts(json, key, counts);
  counts.erase(0);
  return counts;
}

/// The count that the config itself has under `key`, or 0.
std::int64_t own_count(const Config& config, const char* key) {
  const Json value = config.json().value(key, Json());
  const bool is_count = value.is_number_unsigned() && value.get<std::uint64_t>() < std::uint64_t{1} << 30;
  return is_count ? value.get<std::int64_t>() : 0;
}

void check_number_of_experts(const Config& config, std::span<const Tensor> tensors) {
  Counts allowed =
      counts_under(config.json(), {"num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"});
  if (allowed.empty()) return;
  const std::int64_t usual = *allowed.begin();
  // LongCat saves the experts that compute nothing, and ERNIE has as many again for images.
  for (const std::int64_t idle : counts_under(config.json(), {"zero_expert_num"})) allowed.insert(usual + idle);
  if (config.text("model_type").starts_with("ernie4_5_")) allowed.insert(2 * usual);

  constexpr std::string_view kStep = ".experts.";
  std::map<std::string_view, std::int64_t> stored;
  for (const Tensor& tensor : tensors) {
    const std::string_view name = tensor.name;
    const std::size_t at = name.find(kStep);
    if (at == std::string_view::npos) continue;
    const std::string_view rest = name.substr(at + kStep.size());
    const std::optional<int> number = parse_number<int>(rest.substr(0, rest.find('.')));
    if (!number && tensor.shape.size() != 3) continue;
    std::int64_t& count = stored[name.substr(0, at + kStep.size())];
    count = std::max(count, number ? std::int64_t{*number} + 1 : tensor.shape[0]);
  }
  if (stored.empty() || std::ranges::any_of(stored, [&](const auto& one) { return allowed.contains(one.second); }))
    return;
  fail("{} experts are stored as {}*, but {} describes {}", stored.begin()->second, stored.begin()->first,
       config.origin(), usual);
}

/// Of the matrices whose names have one of `patterns`, one must have so many `rows`, by the config's `what`.
void check_rows(const Config& config, std::span<const Tensor> tensors, std::initializer_list<NamePattern> patterns,
                const Counts& rows, std::string_view what) {
  const Tensor* first = nullptr;
  for (const Tensor& tensor : tensors) {
    const auto is_found = [&](const NamePattern& pattern) { return pattern.find(tensor.name).has_value(); };
    if (tensor.shape.size() != 2 || std::ranges::none_of(patterns, is_found)) continue;
    if (rows.contains(tensor.shape[0])) return;
    if (first == nullptr) first = &tensor;
  }
  if (first == nullptr) return;
  fail("{} has shape {}, but {} has {}", first->name, to_string(first->shape), config.origin(), what);
}

}  // namespace

void check_usual_layers(const Config& config, std::span<const Tensor> tensors) {
  check_number_of_experts(config, tensors);
  // Packed weights have other shapes.
  if (config.has("quantization_config")) return;
  const Config text = hub::text_config_of(config);
  const auto check_width = [&](const char* key, std::initializer_list<NamePattern> patterns, Counts rows) {
    const std::int64_t width = own_count(text, key);
    rows.insert(width);
    if (width > 0) check_rows(text, tensors, patterns, rows, fmt::format("{} {}", key, width));
  };
  check_width("intermediate_size", {NamePattern("model.layers.#.mlp.up_proj.weight")},
              counts_under(text.json(),
                           {"dense_intermediate_size", "prefix_dense_intermediate_size", "mlp_intermediate_size"}));
  check_width(text.has("moe_intermediate_size") ? "moe_intermediate_size" : "intermediate_size",
              {NamePattern(".experts.0.up_proj.weight"), NamePattern(".experts.0.w3.weight")},
              counts_under(text.json(), {"expert_ffn_hidden_size"}));

  // Layers with a sliding window may have other heads, and be the only ones.
  if (text.has("swa_num_key_value_heads")) return;
  // A config may leave out a head_dim that is its class's default, so that cannot be worked out.
  const std::int64_t size = own_count(text, "head_dim");
  for (const auto& [key, module] :
       {std::pair("num_key_value_heads", "k_proj"), std::pair("num_attention_heads", "q_proj")}) {
    const std::int64_t heads = own_count(text, key);
    if (heads == 0 || size == 0 || text.has("kv_lora_rank") || text.has(fmt::format("{}_per_layer", key).c_str()))
      continue;
    // Some queries have a gate beside each head.
    const std::int64_t with_gate = heads * size * (module[0] == 'q' ? 2 : 1);
    check_rows(text, tensors, {NamePattern(fmt::format("model.layers.#.self_attn.{}.weight", module))},
               {heads * size, with_gate}, fmt::format("{} {} and head_dim {}", key, heads, size));
  }
}

}  // namespace reshard
