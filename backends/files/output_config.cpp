#include "backends/files/output_config.h"

#include <algorithm>

#include "interface/json.h"
#include "interface/layout_tables.h"

namespace reshard::files {
namespace {

/// Engines read only these. Without them one fails to start or, for rope_theta in vLLM 0.10, silently takes a default.
Json older_keys(const Json& config) {
  Json keys = Json::object();
  if (Json rope = config.value("rope_parameters", Json()); rope.contains("rope_theta")) {
    keys["rope_theta"] = rope["rope_theta"];
    rope.erase("rope_theta");
    if (rope.value("rope_type", Json("default")) != "default") keys["rope_scaling"] = rope;
  }
  const Json model_type = config.value("model_type", Json());
  if (model_type == "qwen3_moe" && config.contains("num_local_experts")) {
    keys["num_experts"] = config["num_local_experts"];
  }
  if (model_type == "deepseek_v3") {
    // In transformers these are fixed.
    keys.update({{"topk_method", "noaux_tc"}, {"scoring_func", "sigmoid"}, {"moe_layer_freq", 1}});
  }
  return keys;
}

}  // namespace

bool may_be_quantised(const Layout& layout) {
  // Four-bit formats pack their weights into bytes or 32-bit words.
  const auto is_packed = [](DType type) {
    return (size_of(type) == 1 && type != DType::boolean) || type == DType::i32;
  };
  const auto is_scale = [](const Tensor& tensor) { return tensor.name.ends_with(".weight_scale"); };
  return std::ranges::any_of(stored_types(layout), is_packed) || std::ranges::any_of(layout.tensors(), is_scale);
}

std::string output_config(const Config& config, const Layout& layout, const Naming& naming) {
  std::string text = config.text_for(prevailing_type(layout));
  const Json given = parse_json(text);
  Json wanted = given;
  if (!may_be_quantised(layout)) wanted.erase("quantization_config");
  if (naming.is_engine) {
    const Json keys = older_keys(given);
    for (const auto& [key, value] : keys.items()) {
      if (wanted[key].is_null()) wanted[key] = value;
    }
  }
  return wanted == given ? text : wanted.dump(2) + '\n';
}

}  // namespace reshard::files
