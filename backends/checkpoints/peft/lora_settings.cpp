#include "backends/checkpoints/peft/lora_settings.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "interface/support/json.h"

namespace reshard::checkpoints {
namespace {

// Patterns apply in the order in which they are written.
using OrderedJson = nlohmann::ordered_json;

constexpr std::int64_t kMaxAdapterConfigBytes = std::int64_t{16} << 20;
// The matcher recurses, for each character of a pattern and of a name.
constexpr std::size_t kMaxPatternBytes = 1024;
constexpr double kMaxLoraRank = 1 << 20;
constexpr double kPeftDefault = 8;

/// Whether Python would take it for true.
bool is_set(const OrderedJson& value) { return !(value.empty() || value == false || value == 0); }

/// PEFT turns its variants on by keys of two forms, so one that is new here is refused too.
bool is_variant(std::string_view key) {
  constexpr std::array kOthers{"alora_invocation_tokens", "layer_replication", "lora_bias", "target_parameters",
                               "trainable_token_indices"};
  // These change the scale, the first values or where training runs, and not what the factors mean.
  constexpr std::array kHarmless{"use_rslora", "eva_config", "runtime_config"};
  if (std::ranges::find(kHarmless, key) != kHarmless.end()) return false;
  return key.starts_with("use_") || key.ends_with("_config") || std::ranges::find(kOthers, key) != kOthers.end();
}

void require_plain_lora(const OrderedJson& config) {
  if (config.at("peft_type") != "LORA")
    fail("its peft_type is {}, and only LORA is merged", config["peft_type"].dump());
  for (const auto& [key, value] : config.items()) {
    if (is_variant(key) && is_set(value)) fail("it sets {}, and only plain LoRA is merged", key);
  }
  const OrderedJson start = config.value("init_lora_weights", OrderedJson());
  if (start.is_string() && start != "gaussian" && start != "eva" && start != "orthogonal") {
    fail("its init_lora_weights is {}, which may have changed the base model; have PEFT save it as plain LoRA",
         start.dump());
  }
}

bool read_flag(const OrderedJson& config, const char* key) {
  const OrderedJson value = config.value(key, OrderedJson());
  if (!value.is_null() && !value.is_boolean()) fail("{} is {}, and should be true or false", key, value.dump());
  return value == true;
}

LoraSettings::Setting read_setting(const OrderedJson& config, const char* key, const char* patterns_key, bool is_rank) {
  const auto number = [&](const OrderedJson& value, std::string_view where) {
    const double read = value.is_number() ? value.get<double>() : 0;
    if (!value.is_number() || (is_rank && (read < 1 || read > kMaxLoraRank || read != std::floor(read)))) {
      fail("{} has {}, which is no {}", where, value.dump(), is_rank ? "rank" : "number");
    }
    return read;
  };
  LoraSettings::Setting setting{number(config.value(key, OrderedJson(kPeftDefault)), key), {}};
  const OrderedJson patterns = config.value(patterns_key, OrderedJson());
  if (!patterns.is_null() && !patterns.is_object()) fail("{} is not an object", patterns_key);
  for (const auto& [pattern, value] : patterns.items()) {
    if (pattern.size() > kMaxPatternBytes) fail("{} has a key of over {} bytes", patterns_key, kMaxPatternBytes);
    try {
      setting.exceptions.emplace_back(fmt::format(R"((.*\.)?({}))", pattern), number(value, patterns_key));
    } catch (const std::regex_error& error) {
      fail("{} has '{}', which cannot be read as a regular expression: {}", patterns_key, pattern, error.what());
    }
  }
  return setting;
}

}  // namespace

double LoraSettings::Setting::of(const std::string& module) const {
  if (module.size() > kMaxPatternBytes) fail("a module has a name of over {} bytes", kMaxPatternBytes);
  const auto found =
      std::ranges::find_if(exceptions, [&](const auto& entry) { return std::regex_match(module, entry.first); });
  return found == exceptions.end() ? usual : found->second;
}

LoraSettings read_lora_settings(const std::filesystem::path& path) {
  const auto file = std::make_shared<const InputFile>(path);
  const std::string text = read_text(path, kMaxAdapterConfigBytes);
  return within(path.string(), [&] {
    if (!parse_json(text).is_object()) fail("it is not a JSON object");
    return reading_json([&] {
      const OrderedJson config = OrderedJson::parse(text);
      require_plain_lora(config);
      return LoraSettings{file, read_setting(config, "r", "rank_pattern", true),
                          read_setting(config, "lora_alpha", "alpha_pattern", false), read_flag(config, "use_rslora"),
                          read_flag(config, "fan_in_fan_out")};
    });
  });
}

}  // namespace reshard::checkpoints
