// Reads the settings that a Megatron checkpoint was trained with.
#include <yaml-cpp/depthguard.h>
#include <yaml-cpp/yaml.h>

#include "backends/trainers/megatron/checkpoint/readers.h"
#include "interface/support/json.h"

namespace reshard::checkpoints {
namespace {

namespace fs = std::filesystem;
using megatron::Settings;

// Real files have about 20 KiB. The YAML parser may need 250 bytes of memory for each byte.
constexpr std::int64_t kMaxSettingsBytes = std::int64_t{512} << 10;

constexpr const char* kVision = "vision_config";

void add_values(const Json& object, const std::string& prefix, Settings& settings) {
  for (const auto& item : object.items()) {
    if (item.value().is_boolean()) settings.values[prefix + item.key()] = item.value().get<bool>() ? 1 : 0;
    if (item.value().is_number_integer()) settings.values[prefix + item.key()] = item.value().get<std::int64_t>();
  }
}

Settings read_json(const fs::path& path) {
  Settings settings{path.string(), {}};
  const std::string text = read_text(path, kMaxSettingsBytes);
  const Json json = within(settings.origin, [&] { return parse_json(text); });
  if (!json.is_object()) fail("{} does not hold a JSON object", settings.origin);
  add_values(json, "", settings);
  if (json.contains(kVision)) add_values(json.at(kVision), fmt::format("{}.", kVision), settings);
  return settings;
}

/// Takes the whole numbers and the flags of one mapping.
void add_values(const YAML::Node& block, const std::string& prefix, Settings& settings) {
  if (!block || !block.IsMap()) return;
  for (const auto& entry : block) {
    const std::string name = prefix + entry.first.Scalar();
    if (bool flag = false; YAML::convert<bool>::decode(entry.second, flag)) settings.values[name] = flag ? 1 : 0;
    if (std::int64_t number = 0; YAML::convert<std::int64_t>::decode(entry.second, number)) {
      settings.values[name] = number;
    }
  }
}

/// Reads the block "model" and its parts. Python's tags are passed over, and nothing in them is run.
Settings read_yaml(const fs::path& path) {
  Settings settings{path.string(), {}};
  try {
    const YAML::Node root = YAML::Load(read_text(path, kMaxSettingsBytes));
    if (const YAML::Node model = root.IsMap() ? root["model"] : YAML::Node(); model && model.IsMap()) {
      add_values(model, "", settings);
      add_values(model["transformer"], "", settings);
      add_values(model[kVision], fmt::format("{}.", kVision), settings);
    }
  } catch (const YAML::DeepRecursion& error) {
    fail("{} is nested {} levels deep, which is too many", settings.origin, error.depth());
  } catch (const YAML::Exception& error) {
    fail("{} is not YAML: line {}: {}", settings.origin, error.mark.line + 1, error.msg);
  }
  if (settings.empty()) fail("{} has no settings under 'model:'", settings.origin);
  // Unless padding is still to be added, this one counts any that there is.
  if (const auto rows = settings.find("vocab_size"); rows && settings.find("should_pad_vocab") != 1) {
    settings.values.erase("vocab_size");
    settings.values.emplace(megatron::kEmbeddingRows, *rows);
  }
  return settings;
}

}  // namespace

Settings megatron_settings_of(Value state, const fs::path& file) {
  Settings settings;
  const std::optional<Value> args = state.find("args");
  if (!args) return settings;
  settings.origin = file.string();
  for (const auto& [name, value] : (args->kind() == Pickle::Kind::dict ? *args : args->state()).entries()) {
    if (value.kind() == Pickle::Kind::integer) settings.values.emplace(name.text(), value.integer());
  }
  // The command line's number of groups counts only together with its flag.
  if (settings.find("group_query_attention") == 0) {
    settings.values.erase("num_query_groups");
    if (const auto heads = settings.find("num_attention_heads")) settings.values["num_query_groups"] = *heads;
  }
  return settings;
}

Settings megatron_settings_near(const fs::path& folder) {
  Settings settings;
  if (is_present(folder / "run_config.yaml")) settings = read_yaml(folder / "run_config.yaml");
  // verl keeps the weights in dist_ckpt/ or model/dist_ckpt/.
  fs::path above = normal_folder(folder);
  for (const std::string_view name : {"dist_ckpt", "model"}) {
    if (!settings.empty() || above.filename() != name) break;
    above = above.parent_path();
    if (is_present(above / "transformer_config.json")) settings = read_json(above / "transformer_config.json");
  }
  return settings;
}

}  // namespace reshard::checkpoints
