#include "backends/trainers/megatron/settings.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "interface/support/fail.h"

namespace reshard::megatron {
namespace {

/// A flag that changes what weights mean, and perhaps no shape. It must be off, unless the family says otherwise.
struct Flag {
  std::string_view name;
  std::string_view effect;
  std::string_view old_name = {};
};

constexpr std::array kFlags{
    Flag{"layernorm_zero_centered_gamma", "each norm is stored less 1", "apply_layernorm_1p"},
    Flag{"rotary_interleaved", "the rows of each query and key head are in another order"},
    Flag{"attention_output_gate", "linear_qkv also holds gates"},
    Flag{"moe_mlp_glu_interleave_size", "the experts' gate and up rows may alternate"},
    Flag{"moe_shared_expert_glu_interleave_size", "the shared expert's gate and up rows may alternate"},
    Flag{"use_mup", "the weights are meant to be scaled as they are used"},
};

/// Whether `rows` may be `vocabulary` rounded up: by this run, or by a user who gave it a round number.
bool is_padded(std::int64_t vocabulary, std::int64_t rows, const Settings& settings) {
  constexpr std::int64_t kRound = 64;
  constexpr std::int64_t kMostPadding = 8192;
  // Unless we know better, the multiple is a power of two times a likely TP size.
  std::int64_t multiple = std::gcd(std::max<std::int64_t>(rows, 1), kMostPadding * 3 * 5 * 7);
  if (const auto divisor = settings.find("make_vocab_size_divisible_by")) {
    multiple = std::clamp<std::int64_t>(*divisor, 1, kMostPadding) *
               std::clamp<std::int64_t>(settings.find("tensor_model_parallel_size").value_or(1), 1, kMostPadding);
  }
  return rows < vocabulary + (rows % kRound == 0 ? std::max(multiple, kMostPadding) : multiple);
}

}  // namespace

std::optional<std::int64_t> Settings::find(std::string_view name) const {
  const auto found = values.find(name);
  return found == values.end() ? std::nullopt : std::optional(found->second);
}

void Settings::require_fit(const Model& model, const MegatronTable& table, const Config& config) const {
  std::map<std::string, std::optional<std::int64_t>> declared = table.settings();
  for (const auto& [flag, effect, old_name] : kFlags) {
    const auto node = declared.extract(std::string(flag));
    const std::optional<std::int64_t> wanted = node ? node.mapped() : 0;
    for (const std::string_view name : {flag, old_name}) {
      const std::optional<std::int64_t> saved = find(name);
      if (!saved || !wanted || saved == wanted) continue;
      const std::string& type = model.family().model_type;
      if (saved != 0)
        fail("{} sets {}, so {}; reshard does not convert that for a {} model", origin, name, effect, type);
      fail("{} does not set {}, but reshard converts a {} model only if {}", origin, name, type, effect);
    }
  }
  const auto differs = [&](std::string_view setting, std::int64_t saved, std::int64_t wanted) {
    fail("{} has {} {}, but {} describes a model with {}", origin, setting, saved, config.origin(), wanted);
  };
  for (const auto& [setting, wanted] : declared) {
    if (const auto saved = find(setting); saved && wanted && saved != wanted) differs(setting, *saved, *wanted);
  }
  // Real rows would pass for padding. Fewer is usual: a tokenizer is often smaller than its model's table.
  const std::int64_t vocabulary = model.dimensions().vocabulary;
  if (const auto saved = find("vocab_size"); saved && *saved > vocabulary) differs("vocab_size", *saved, vocabulary);
  if (const auto rows = find(kEmbeddingRows); rows && !is_padded(vocabulary, *rows, *this)) {
    differs("vocab_size", *rows, vocabulary);
  }
}

}  // namespace reshard::megatron
