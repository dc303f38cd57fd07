// This finds the tensor's element behind a byte of a buffer, so that an error can name it.
#pragma once

#include <cstdint>
#include <optional>

#include "interface/layout/tables.h"

namespace reshard {

struct TensorElement {
  int tensor = 0;  ///< Its number in the layout.
  Shape index;
};

/// What a buffer has at the byte `offset`; nullopt for padding. It is for error messages, and not fast.
[[nodiscard]] std::optional<TensorElement> element_at(const LocalBuffer& local_buffer, std::int64_t offset);

}  // namespace reshard
