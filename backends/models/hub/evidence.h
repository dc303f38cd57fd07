// These tell from a model's names and shapes whether it is as transformers holds it, or as the hub has it.
#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "backends/models/hub/data.h"
#include "backends/models/hub/hub_form.h"

namespace reshard::hub {

/// Where `name` has the `which`-th name in memory of `rule`, unless that is only a part of its name on the hub.
[[nodiscard]] std::optional<NamePattern::Match> find_held(const Rule& rule, std::size_t which, std::string_view name);

/// Whether the tensors under the part's prefix have the names that its rules undo. Renames form chains, so that a
/// name on the hub may be another tensor's in memory. Each rule therefore votes, if just one of its sides is found.
[[nodiscard]] bool has_held_names(const Part& part, std::span<const Tensor> tensors, Held held);

/// For a rule with a `hidden_axis`, which transposes a tensor and keeps its name: whether `shape` is that in memory.
/// Nullopt if it is square. Throws InputError if neither axis has `hidden_size`.
[[nodiscard]] std::optional<bool> is_transposed(const Rule& rule, const Shape& shape, const Config& config);

/// Whether `name` extends that of a stack of experts, as its scales' or its bias's does.
[[nodiscard]] bool goes_with_stack(const NamePattern& stack, std::string_view name);

/// Whether the config names a class that transformers does not have for its type. The first LLaVA, for one, has the
/// model_type of transformers' LLaVA, and other names. One that has transformers' stacks of experts is its kin.
[[nodiscard]] bool is_of_other_code(const Data& data, const Config& config, std::span<const Tensor> tensors);

/// For a part of an unknown type. Throws InputError, with the remedy, if transformers may have changed the tensor.
void require_no_sign_of_change(const Part& part, const Tensor& tensor, const Config& config);

}  // namespace reshard::hub
