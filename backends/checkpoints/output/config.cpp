#include "backends/checkpoints/output/config.h"

#include <algorithm>

#include "backends/models/engine_config.h"
#include "interface/layout/tables.h"
#include "interface/quant_scheme.h"
#include "interface/support/json.h"

namespace reshard::checkpoints {
namespace {

/// Engines read only these. Without them one fails to start or, for rope_theta in vLLM 0.10, silently takes a default.
Json older_keys(const Config& config) {
  Json keys = engine_config(config);
  if (Json rope = config.json().value("rope_parameters", Json()); rope.contains("rope_theta")) {
    keys["rope_theta"] = rope["rope_theta"];
    rope.erase("rope_theta");
    if (rope.value("rope_type", Json("default")) != "default") keys["rope_scaling"] = rope;
  }
  return keys;
}

/// The outermost modules around `left_alone` that have nothing in FP8, such as a vision tower. SGLang has its own names
/// for the layers within, and would take those for FP8. None is numbered: transformers matches "layers.1" to
/// "layers.10".
std::set<std::string> wholly_left_alone(const std::set<std::string>& left_alone,
                                        const std::set<std::string>& narrowed) {
  std::set<std::string> modules;
  for (const std::string& name : left_alone) {
    const std::size_t number = name.find_first_of("0123456789");
    for (std::size_t dot = name.find('.'); dot < number; dot = name.find('.', dot + 1)) {
      const std::string start = name.substr(0, dot + 1);
      if (const auto next = narrowed.lower_bound(start); next != narrowed.end() && next->starts_with(start)) continue;
      modules.insert(name.substr(0, dot));
      break;
    }
  }
  return modules;
}

Json describe_block_fp8(const Layout& layout, Scales scales) {
  constexpr std::string_view kWeight = ".weight";
  // A tied head is not among the tensors.
  std::set<std::string> left_alone{"lm_head"};
  std::set<std::string> narrowed;
  const std::vector<DType> types = stored_types(layout);
  for (std::size_t index = 0; index < types.size(); ++index) {
    const auto& [name, shape] = layout.tensors()[index];
    if (types[index] == DType::f8_e4m3) {
      narrowed.insert(name);
    } else if (shape.size() == 2 && name.ends_with(kWeight)) {
      left_alone.insert(name.substr(0, name.size() - kWeight.size()));
    }
  }
  left_alone.merge(wholly_left_alone(left_alone, narrowed));
  // transformers reads the first list, and some releases of the engines only the second.
  Json config{{"quant_method", "fp8"},
              {"fmt", "e4m3"},
              {"activation_scheme", "dynamic"},
              {"weight_block_size", kBlockFp8.block},
              {"modules_to_not_convert", left_alone},
              {"ignored_layers", left_alone}};
  if (scales == Scales::powers_of_two) config["scale_fmt"] = "ue8m0";
  return config;
}

}  // namespace

std::set<std::string> block_scales(const Layout& layout) {
  std::set<std::string> names;
  const std::vector<DType> types = stored_types(layout);
  for (std::size_t index = 0; index < types.size(); ++index) {
    if (types[index] != DType::f8_e4m3) continue;
    if (layout.tensors()[index].shape.size() != 2) return {};
    names.insert(kBlockFp8.scales_of(layout.tensors()[index]).name);
  }
  const auto found =
      std::ranges::count_if(layout.tensors(), [&](const Tensor& tensor) { return names.contains(tensor.name); });
  if (found < std::ssize(names)) return {};
  return names;
}

bool has_power_of_two_scales(const Config& config) {
  const Json settings = config.json().value("quantization_config", Json());
  return settings.contains("scale_fmt") && settings["scale_fmt"] == "ue8m0";
}

bool may_be_quantized(const Layout& layout) {
  // Four-bit formats pack their weights into bytes or 32-bit words.
  const auto is_packed = [](DType type) {
    return (size_of(type) == 1 && type != DType::boolean) || type == DType::i32;
  };
  const auto is_scale = [](const Tensor& tensor) { return tensor.name.ends_with(".weight_scale"); };
  return std::ranges::any_of(stored_types(layout), is_packed) || std::ranges::any_of(layout.tensors(), is_scale);
}

std::string output_config(const Config& config, const Layout& layout, const Naming& naming, Scales scales) {
  const Config typed(config.text_for(prevailing_type(layout)), config.origin());
  Json wanted = typed.settings();
  if (!may_be_quantized(layout)) wanted.erase("quantization_config");
  if (scales != Scales::as_stored) wanted["quantization_config"] = describe_block_fp8(layout, scales);
  if (naming.is_engine) {
    const Json keys = older_keys(config);
    for (const auto& [key, value] : keys.items()) {
      if (wanted[key].is_null()) wanted[key] = value;
    }
  }
  return typed.with(wanted).text();
}

}  // namespace reshard::checkpoints
