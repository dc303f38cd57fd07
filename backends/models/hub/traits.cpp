#include "backends/models/hub/traits.h"

#include <algorithm>
#include <array>

#include "backends/models/hub/data.h"

namespace reshard {
namespace {

// The ends of the names of vectors that vLLM or SGLang holds in fp32: the biases that choose experts, and the decay of
// state-space and linear-attention layers. They hold for architectures that we do not know, too.
constexpr std::array<std::string_view, 5> kFp32InEngines{"e_score_correction_bias", "e_score_correction_bias_vl",
                                                         "expert_bias", "router_bias", "A_log"};

}  // namespace

Fp32Tensors::Fp32Tensors(const Config& config, std::string_view data) {
  const std::string type = hub::model_type_of(config);
  // The config may have chosen another language model than the usual one.
  const std::string text_type = hub::text_config_of(config).text("model_type");
  const hub::Data built_in;
  for (const Json& entry : std::array{built_in.model(type), built_in.model(text_type), hub::Data(data).model(type)}) {
    for (const auto& [key, texts] : {std::pair("fp32", &always_), std::pair("fp32_beside_fp16", &beside_fp16_)}) {
      if (!entry.contains(key)) continue;
      for (const Json& text : entry.at(key)) texts->push_back(text.get<std::string>());
    }
  }
}

bool Fp32Tensors::has(std::string_view name, DType dtype) const {
  const auto is_in_name = [&](const std::string& text) { return name.find(text) != std::string_view::npos; };
  return std::ranges::any_of(kFp32InEngines, [&](std::string_view end) { return name.ends_with(end); }) ||
         std::ranges::any_of(always_, is_in_name) ||
         (dtype == DType::f16 && std::ranges::any_of(beside_fp16_, is_in_name));
}

std::map<std::string, std::string> tied_copies(const Config& config) {
  const Json entry = hub::Data().model(hub::model_type_of(config));
  return (entry.contains("tied") ? entry.at("tied") : Json::object()).get<std::map<std::string, std::string>>();
}

}  // namespace reshard
