#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <variant>

#include <reshard/fsdp.h>
#include <reshard/megatron.h>

#include "backends/engines/sglang.h"
#include "backends/engines/vllm.h"
#include "backends/models/model.h"

namespace reshard {

/// A LayoutSpec is a parsed "name:key=value,...".
class LayoutSpec {
 public:
  /// Throws InputError, quoting `text`.
  explicit LayoutSpec(std::string_view text);

  [[nodiscard]] const std::string& text() const { return text_; }
  [[nodiscard]] bool is_hf() const { return std::holds_alternative<Hf>(kind_); }
  [[nodiscard]] bool is_engine() const {
    return as_vllm() != nullptr || std::holds_alternative<sglang::Parallelism>(kind_);
  }
  /// Null for any other spec.
  [[nodiscard]] const vllm::Parallelism* as_vllm() const { return std::get_if<vllm::Parallelism>(&kind_); }

  /// The layers for multi-token prediction that it asks for. hf asks for none, but holds any that a model has.
  [[nodiscard]] int mtp_layers() const;

  /// Whether an FSDP spec stacks the model's experts.
  /// Nullopt for other specs, and for a model that has no separate experts on the hub.
  [[nodiscard]] std::optional<bool> stacks_experts(const Model& model) const;

  /// Throws InputError, quoting the spec, if the model cannot be held or delivered this way.
  [[nodiscard]] Layout layout(const Model& model, Delivery delivery = Delivery::shards) const;

 private:
  struct Hf {};
  struct Fsdp {
    bool is_flat;  ///< FSDP1.
    fsdp::Mesh mesh;
  };
  using Kind = std::variant<Hf, Fsdp, megatron::Parallelism, vllm::Parallelism, sglang::Parallelism>;

  [[nodiscard]] static Kind parse(std::string_view text);

  std::string text_;
  Kind kind_;
};

}  // namespace reshard
