#include "backends/models/engine_config.h"

#include "backends/models/expansion.h"

namespace reshard {

Json engine_config(const Config& config) {
  Json keys = Json::object();
  const Family* family = find_family(config);
  if (family == nullptr) return keys;
  const Expansion expansion(*family, config, {});
  const language::Environment environment = expansion.environment();
  const language::Scope::Pointer scope = language::Scope::of(environment, *family->definition);
  for (const auto& [key, field] : family->definition->engine_config) {
    keys[key] = scope->get(*field, [](const language::Value& value) {
      return value.is_text() ? Json(value.text()) : Json(value.size(0));
    });
  }
  return keys;
}

}  // namespace reshard
