#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace reshard::megatron {

/// What a vision-language model calls the GPTModel or HybridModel within it.
constexpr std::string_view kLanguageModel = "language_model.";
/// The layers that pipeline stages share out.
constexpr std::string_view kLayers = "decoder.layers.";
/// A GPTModel calls it final_layernorm.
constexpr std::string_view kHybridNorm = "decoder.final_norm.weight";

/// A Key is a key of a state dict or of a distributed checkpoint, with one spelling for wrappers, MTP and experts.
/// "module.decoder.layers.3.mlp.experts.linear_fc1.weight5" has the name
/// "decoder.layers.3.mlp.experts.local_experts.5.linear_fc1.weight".
struct Key {
  /// Without kLanguageModel. It lacks the number of a layer or an expert where the tensor has an axis instead.
  std::string name;
  bool in_language_model = false;
  bool grouped = false;  ///< The legacy GroupedMLP: all of a rank's experts in turn, each transposed.

  /// Any text is a key, though perhaps not of a parameter that reshard knows.
  [[nodiscard]] static Key parse(std::string_view text);

  [[nodiscard]] bool is_embedding() const { return name == "embedding.word_embeddings.weight"; }
  [[nodiscard]] bool is_head() const { return name == "output_layer.weight"; }
  [[nodiscard]] bool in_layer() const { return name.starts_with(kLayers); }
  [[nodiscard]] bool in_expert() const;

  // In a state dict, these count from the rank's first.
  [[nodiscard]] std::optional<int> layer() const;
  [[nodiscard]] std::optional<int> mtp_layer() const;
  [[nodiscard]] std::optional<int> expert() const;

  /// These need in_layer() and in_expert().
  void set_layer(std::int64_t number);
  void set_expert(std::int64_t number);
};

/// The whole number between `position` and the next dot, if that is what stands there.
[[nodiscard]] std::optional<int> number_at(std::string_view name, std::size_t position);

/// The local layer spec's name for a parameter that TransformerEngine, or another release, calls `name`.
[[nodiscard]] std::string local_spec_name(std::string name);

}  // namespace reshard::megatron
