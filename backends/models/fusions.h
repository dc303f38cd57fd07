#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "backends/models/model.h"

namespace reshard {

/// Weights that are held one under another.
struct FusedParameter {
  std::string name;
  std::vector<const Weight*> weights;
  DType dtype = DType::bf16;
  std::int64_t slots = 0;   ///< If it is a stack of experts: how many, each with an equal share of the weights.
  std::int64_t copies = 1;  ///< How many times a tensor-parallel group holds it, each cut so many fewer ways.
};

/// What a model's family says under "vllm" or "sglang", over the library of that name.
class Fusions {
 public:
  /// Names for its expressions, such as a spec's keys.
  using Facts = std::map<std::string, std::variant<std::monostate, std::int64_t, std::string>>;

  [[nodiscard]] static bool are_described(const Family& family, std::string_view holder);

  /// `model` must outlive it. Throws InputError if one of the family's checks fails.
  Fusions(const Model& model, std::string_view holder, const Facts& facts = {});

  /// These give what a name in `let` means.
  [[nodiscard]] bool flag(std::string_view name) const;
  [[nodiscard]] std::vector<std::string> texts(std::string_view name) const;

  /// In the model's order. The first rule whose tensors all exist applies, and other tensors keep their names.
  /// A tied head is not among them. Throws InputError if no rule takes an expert's tensor.
  [[nodiscard]] std::vector<FusedParameter> parameters() const;

 private:
  class Rules;

  std::shared_ptr<const Rules> rules_;
};

}  // namespace reshard
