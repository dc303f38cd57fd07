#include "backends/models/architecture.h"

#include <algorithm>
#include <optional>

#include "backends/models/family.h"
#include "interface/support/json.h"

namespace reshard {
namespace {

constexpr std::int64_t kMaxLabels = 1 << 16;

/// "Qwen3" of "Qwen3ForCausalLM". Nullopt if the config names a class that may well have a classifier's head.
std::optional<std::string> stem_of_class(const Config& config) {
  std::string name = config.architecture();
  // These share their language models' classes with the models that have towers, but not their classifiers.
  const std::string type = config.text("model_type");
  if (name.ends_with("ForCausalLM") && type == "gemma3_text") return "Gemma3Text";
  if (name.ends_with("ForCausalLM") && type == "qwen3_5_text") return "Qwen3_5Text";
  // OpenRLHF gives the last two names to its own classes, whatever they wrap.
  if (name.empty() || name == "CriticModel" || name == "RewardModel") {
    if (const Family* family = find_family(config)) name = family->architecture;
  }
  for (const std::string_view task : {"ForCausalLM", "ForConditionalGeneration", "LMHeadModel"}) {
    if (name.ends_with(task)) return name.substr(0, name.size() - task.size());
  }
  return std::nullopt;
}

void set_labels(Json& settings, std::int64_t count) {
  // transformers has two unless it is told otherwise.
  const Json named = settings.value("id2label", Json());
  if (count == (named.is_null() ? 2 : std::ssize(named))) return;
  if (count > kMaxLabels) fail("its classifier has {} labels, and the limit is {}", count, kMaxLabels);
  settings.erase("num_labels");
  settings["id2label"] = settings["label2id"] = Json::object();
  for (std::int64_t label = 0; label < count; ++label) {
    const std::string name = fmt::format("LABEL_{}", label);
    settings["id2label"][std::to_string(label)] = name;
    settings["label2id"][name] = label;
  }
}

}  // namespace

bool is_classifier(const Config& config) { return config.architecture().ends_with("Classification"); }

bool is_classifier_head(std::string_view name) {
  return name == "score.weight" || name == "score.bias" || name == "classifier.weight" || name == "classifier.bias";
}

Config with_true_architecture(const Config& config, std::span<const Tensor> tensors, bool had_tied_head) {
  const Tensor* weight = nullptr;
  bool has_bias = false;
  bool generates = had_tied_head;
  for (const Tensor& tensor : tensors) {
    generates = generates || tensor.name.ends_with("lm_head.weight") || tensor.name == "embed_out.weight";
    if (!is_classifier_head(tensor.name)) continue;
    if (tensor.name.ends_with(".bias")) has_bias = true;
    if (tensor.shape.size() == 2) weight = &tensor;
  }

  Json settings = config.settings();
  if (const auto stem = weight == nullptr || generates ? std::nullopt : stem_of_class(config)) {
    // Only the head for tokens has a bias.
    settings["architectures"] = {*stem + (has_bias ? "ForTokenClassification" : "ForSequenceClassification")};
    within(config.origin(), [&] { set_labels(settings, weight->shape.front()); });
  } else if (config.architecture() != config.text("architectures")) {
    settings["architectures"] = {config.architecture()};
  }
  return config.with(settings);
}

}  // namespace reshard
