#include "tools/offline/trained_settings.h"

#include <algorithm>
#include <array>

#include <fmt/format.h>

#include "interface/support/json.h"

namespace reshard {
namespace {

constexpr const char* kText = "text_config";
constexpr const char* kRope = "rope_parameters";
constexpr const char* kScaling = "rope_scaling";

/// It says how the run was saved or trained, or describes tensors that come from the base.
bool stays_the_bases(std::string_view key) {
  constexpr std::array kKeys{"architectures",
                             "auto_map",
                             "dtype",
                             "gradient_checkpointing",
                             "model_type",
                             "mtp_num_hidden_layers",
                             "num_nextn_predict_layers",
                             "output_router_logits",
                             "quantization_config",
                             "torch_dtype",
                             "transformers_version",
                             "use_cache"};
  return key.starts_with('_') || std::ranges::find(kKeys, key) != kKeys.end();
}

/// Runs set these, and every release means the same by them.
bool is_usual_to_set(std::string_view key) {
  constexpr std::array kKeys{
      "id2label",     "label2id",   "max_position_embeddings", "partial_rotary_factor", "rope_local_base_freq",
      "rope_scaling", "rope_theta", "sliding_window",          "tie_word_embeddings",   "vocab_size"};
  return key.ends_with("_token_id") || std::ranges::find(kKeys, key) != kKeys.end();
}

bool has_section(const Json& settings, const char* key) { return settings.value(key, Json()).is_object(); }

/// A rope_scaling without what releases spell differently. It is null if it does nothing.
Json meaning_of_scaling(Json scaling) {
  if (!scaling.is_object()) return scaling;
  const Json type = scaling.value("rope_type", scaling.value("type", Json("default")));
  scaling.erase("type");
  scaling.erase("rope_type");
  if (type != "default" && type != "mrope") scaling["rope_type"] = type == "su" ? Json("longrope") : type;
  return scaling.empty() ? Json() : scaling;
}

Json meaning_of(const std::string& key, Json value) {
  if (key == kScaling) return meaning_of_scaling(std::move(value));
  if ((key == "layer_types" || key == "layers_block_type") && value.is_array()) {
    std::replace(value.begin(), value.end(), Json("mamba"), Json("linear_attention"));
    std::replace(value.begin(), value.end(), Json("attention"), Json("full_attention"));
  }
  return value;
}

/// Puts the keys of transformers 4, which every release reads, in the place of rope_parameters, if there are such.
void spell_rope_the_older_way(Json& settings) {
  const Json all = settings.at(kRope);
  Json rope = has_section(all, "full_attention") ? all.at("full_attention") : all;
  // The second is a tower's, for which transformers 4 had no setting.
  if (!rope.contains("rope_theta") || rope.value("rope_type", Json()) == "axial") return;
  settings.erase(kRope);
  if (has_section(all, "sliding_attention")) {
    const Json local = all.at("sliding_attention").value("rope_theta", Json());
    if (local != rope["rope_theta"]) settings["rope_local_base_freq"] = local;
  }
  for (const char* key : {"rope_theta", "partial_rotary_factor"}) {
    if (rope.contains(key)) settings[key] = rope[key];
    rope.erase(key);
  }
  // Phi-3 has this outside, and refuses it within.
  const char* length = "original_max_position_embeddings";
  if (settings.value(length, Json()) == rope.value(length, Json())) rope.erase(length);
  settings[kScaling] = meaning_of_scaling(rope).is_null() ? Json() : rope;
}

void spell_rope_alike(Json& base, Json& run) {
  if (!has_section(run, kRope)) {
    if (has_section(base, kRope) && run.contains("rope_theta")) spell_rope_the_older_way(base);
  } else if (!has_section(base, kRope)) {
    spell_rope_the_older_way(run);
  } else if (base.at(kRope) != run.at(kRope)) {
    // transformers would prefer it.
    base.erase(kScaling);
  }
}

/// `run`, with its language model's settings at the depth where `base` has them.
Json nested_like(const Json& base, Json run) {
  if (has_section(base, kText) == has_section(run, kText)) return run;
  if (has_section(base, kText)) {
    // A model with a tower has a few of them beside its text_config too.
    Json nested{{kText, run}};
    for (const auto& [key, value] : run.items()) {
      if (base.contains(key)) nested[key] = value;
    }
    return nested;
  }
  Json flat = run.at(kText);
  for (const auto& [key, value] : run.items()) {
    if (key != kText && !value.is_null()) flat[key] = value;
  }
  return flat;
}

struct SettingsMerge {
  std::string_view file;
  bool may_narrow_tokens;  ///< Off where trainers put their tokenizer's one stop token in the place of a list.
  bool takes_any_key;      ///< Off where a key that the base lacks may be a default of another release.
  std::vector<std::string>* notes;
  std::vector<std::string> left_out = {};

  [[nodiscard]] bool is_change(const std::string& key, const Json& from, const Json& to) const {
    if (stays_the_bases(key) || meaning_of(key, from) == meaning_of(key, to)) return false;
    if (!key.ends_with("_token_id")) return true;
    // transformers writes null for a token that it was not told of.
    return !to.is_null() && (may_narrow_tokens || std::find(from.begin(), from.end(), to) == from.end());
  }

  void apply(Json& base, Json run, const std::string& path = "") {
    spell_rope_alike(base, run);
    for (const auto& [key, value] : run.items()) {
      const Json old = base.value(key, Json());
      if (!is_change(key, old, value)) continue;
      if (key.ends_with("_config") && old.is_object() && value.is_object()) {
        apply(base[key], value, path + key + '.');
      } else if (base.contains(key) || takes_any_key || is_usual_to_set(key)) {
        notes->push_back(fmt::format("kept from the run: {}{} is {} in {}, and {} in the base model", path, key,
                                     dump_json(value), file, old.is_null() ? "not set" : dump_json(old)));
        base[key] = value;
      } else {
        left_out.push_back(path + key);
      }
    }
  }
};

}  // namespace

bool is_text_only(const Config& run, const Config& base) {
  return (base.has(kText) || base.has("vision_config")) && !run.has(kText) && !run.has("vision_config");
}

Config with_trained_settings(const Config& base, const Config& run, std::vector<std::string>& notes) {
  const bool is_same_release = base.text("transformers_version") == run.text("transformers_version");
  SettingsMerge merge{"config.json", false, is_same_release, &notes};
  Json settings = base.settings();
  merge.apply(settings, nested_like(settings, run.settings()));
  if (!merge.left_out.empty()) {
    notes.push_back(fmt::format("left out of config.json, as defaults of the run's release of transformers: {}",
                                fmt::join(merge.left_out, ", ")));
  }
  return base.with(settings);
}

Config with_trained_generation(const Config& base, const Config& run, std::vector<std::string>& notes) {
  Json settings = base.settings();
  SettingsMerge{"generation_config.json", !run.flag("_from_model_config"), true, &notes}.apply(settings,
                                                                                               run.settings());
  return base.with(settings);
}

}  // namespace reshard
