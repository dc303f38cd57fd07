#include "backends/trainers/megatron/checkpoint/settings.h"

#include <sstream>

#include "backends/checkpoints/common/contents.h"
#include "interface/support/json.h"

namespace reshard::checkpoints {
namespace {

namespace fs = std::filesystem;
using megatron::Settings;

constexpr std::int64_t kMaxSettingsBytes = std::int64_t{16} << 20;

Settings read_json(const fs::path& path) {
  Settings settings{path.string(), {}};
  const std::string text = read_text(path, kMaxSettingsBytes);
  const Json json = within(settings.origin, [&] { return parse_json(text); });
  if (!json.is_object()) fail("{} does not hold a JSON object", settings.origin);
  for (const auto& item : json.items()) {
    if (item.value().is_boolean()) settings.values[item.key()] = item.value().get<bool>() ? 1 : 0;
    if (item.value().is_number_integer()) settings.values[item.key()] = item.value().get<std::int64_t>();
  }
  return settings;
}

/// Reads only the lines "name: value" of the block "model:" and of its "transformer:", as Megatron prints them.
Settings read_yaml(const fs::path& path) {
  Settings settings{path.string(), {}};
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
    if (value == "true" || value == "True") settings.values[name] = 1;
    if (value == "false" || value == "False") settings.values[name] = 0;
    if (const auto number = numbers_in(value, "#")) settings.values[name] = number->front();
  }
  if (settings.values.empty()) fail("{} has no settings under 'model:', indented by two spaces", settings.origin);
  settings.values.erase("vocab_size");  // Here it may count the padding.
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
