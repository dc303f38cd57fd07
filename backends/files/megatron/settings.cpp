#include "backends/files/megatron/settings.h"

#include <array>
#include <sstream>

#include "backends/files/contents.h"
#include "interface/json.h"

namespace reshard::files {
namespace {

namespace fs = std::filesystem;

constexpr std::int64_t kMaxSettingsBytes = std::int64_t{16} << 20;

struct Unsupported {
  std::string_view setting;
  std::string_view effect;
};

constexpr std::array kUnsupported{
    Unsupported{"layernorm_zero_centered_gamma", "each norm is stored less 1"},
    Unsupported{"apply_layernorm_1p", "each norm is stored less 1"},
    Unsupported{"rotary_interleaved", "the rows of each query and key head are in another order"},
    Unsupported{"attention_output_gate", "linear_qkv also holds gates"},
    Unsupported{"moe_mlp_glu_interleave_size", "the experts' gate and up rows may alternate"},
    Unsupported{"moe_shared_expert_glu_interleave_size", "the shared expert's gate and up rows may alternate"},
    Unsupported{"use_mup", "the weights are meant to be scaled as they are used"},
};

}  // namespace

MegatronSettings MegatronSettings::of_state(Value state, const fs::path& file) {
  MegatronSettings settings;
  const std::optional<Value> args = state.find("args");
  if (!args) return settings;
  settings.origin_ = file.string();
  for (const auto& [name, value] : (args->kind() == Pickle::Kind::dict ? *args : args->state()).entries()) {
    if (value.kind() == Pickle::Kind::integer) settings.values_.emplace(name.text(), value.integer());
  }
  // The command line's number of groups counts only together with its flag.
  if (settings.find("group_query_attention") == 0) {
    settings.values_.erase("num_query_groups");
    if (const auto heads = settings.find("num_attention_heads")) settings.values_["num_query_groups"] = *heads;
  }
  return settings;
}

MegatronSettings MegatronSettings::near(const fs::path& folder) {
  MegatronSettings settings;
  if (is_present(folder / "run_config.yaml")) settings.read_yaml(folder / "run_config.yaml");
  // verl keeps the weights in dist_ckpt/ or model/dist_ckpt/.
  fs::path above = normal_folder(folder);
  for (const std::string_view name : {"dist_ckpt", "model"}) {
    if (!settings.empty() || above.filename() != name) break;
    above = above.parent_path();
    if (is_present(above / "transformer_config.json")) settings.read_json(above / "transformer_config.json");
  }
  return settings;
}

void MegatronSettings::read_json(const fs::path& path) {
  origin_ = path.string();
  const std::string text = InputFile(path).read_all(kMaxSettingsBytes);
  const Json json = within(origin_, [&] { return parse_json(text); });
  if (!json.is_object()) fail("{} does not hold a JSON object", origin_);
  for (const auto& item : json.items()) {
    if (item.value().is_boolean()) values_[item.key()] = item.value().get<bool>() ? 1 : 0;
    if (item.value().is_number_integer()) values_[item.key()] = item.value().get<std::int64_t>();
  }
}

/// Reads only the lines "name: value" of the block "model:" and of its "transformer:", as Megatron prints them.
void MegatronSettings::read_yaml(const fs::path& path) {
  origin_ = path.string();
  std::istringstream lines(read_text(path, kMaxSettingsBytes));
  bool in_model = false;
  bool in_transformer = false;
  for (std::string line; std::getline(lines, line);) {
    const std::string_view entry = trimmed(std::string_view(line).substr(0, line.find('#')));
    if (entry.empty()) continue;
    const std::size_t indent = line.find_first_not_of(' ');
    if (indent == 0) in_model = entry == "model:";
    if (indent <= 2) in_transformer = entry == "transformer:";
    const std::size_t colon = entry.find(": ");
    if (!in_model || colon == std::string::npos || indent != (in_transformer ? 4 : 2)) continue;
    const std::string name(entry.substr(0, colon));
    const std::string_view value = trimmed(entry.substr(colon + 1));
    if (value == "true" || value == "True") values_[name] = 1;
    if (value == "false" || value == "False") values_[name] = 0;
    if (const auto number = numbers_in(value, "#")) values_[name] = number->front();
  }
  if (values_.empty()) fail("{} has no settings under 'model:', indented by two spaces", origin_);
  values_.erase("vocab_size");  // Here it may count the padding.
}

std::optional<std::int64_t> MegatronSettings::find(std::string_view name) const {
  const auto found = values_.find(name);
  return found == values_.end() ? std::nullopt : std::optional(found->second);
}

void MegatronSettings::require_fit(const Model& model, const Config& config) const {
  for (const auto& [setting, effect] : kUnsupported) {
    if (find(setting).value_or(0) != 0)
      fail("{} sets {}, so {}; reshard does not convert that", origin_, setting, effect);
  }
  const auto differs = [&](std::string_view setting, std::int64_t saved, std::int64_t wanted) {
    fail("{} has {} {}, but {} describes a model with {}", origin_, setting, saved, config.origin(), wanted);
  };
  const Dimensions& dimensions = model.dimensions();
  for (const auto& [setting, wanted] : {std::pair{"num_layers", dimensions.layers},
                                        {"num_attention_heads", dimensions.heads},
                                        {"num_query_groups", dimensions.kv_heads},
                                        {"num_experts", dimensions.experts},
                                        {"num_moe_experts", dimensions.experts}}) {
    // Latent attention has no groups, whatever was saved.
    if (wanted == 0 && std::string_view(setting) == "num_query_groups") continue;
    if (const auto saved = find(setting); saved && *saved != wanted) differs(setting, *saved, wanted);
  }
  // Real rows would pass for padding. Fewer is usual: a tokenizer is often smaller than its model's table.
  if (const auto saved = find("vocab_size"); saved && *saved > dimensions.vocabulary) {
    differs("vocab_size", *saved, dimensions.vocabulary);
  }
}

}  // namespace reshard::files
