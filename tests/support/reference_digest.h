#pragma once

#include <cstddef>
#include <optional>

#include <reshard/digest.h>

#include "support/shards.h"

// The digest as docs/digest.md defines it, element by element. It shares no code with the library.

namespace reshard::test {

[[nodiscard]] std::uint64_t reference_key(const Tensor& tensor);

/// Of the elements of `piece`, in `buffer`.
[[nodiscard]] Digest reference_digest(const Piece& piece, DType dtype, ConstMemory buffer);

/// Of the weights that Shards writes for `version`, for all of a layout's tensors or `only` some.
[[nodiscard]] Digest reference_digest(const Layout& layout, Version version, const std::optional<Names>& only = {});

}  // namespace reshard::test
