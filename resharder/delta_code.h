#pragma once

#include <cstddef>
#include <optional>

#include <reshard/sink.h>

// A bucket's changes, in units of two bytes whatever the types in it. For each unit that has changed, the code has the
// number of units since the last such one, seven bits to a byte with the top bit for "more", and then its new value.
// It holds no old values and no differences, so applying it twice does no harm.

namespace reshard {

/// Codes how `bucket` differs from `snapshot`, and makes the snapshot equal to it. Returns the length of the code, or
/// nothing if that would be no shorter than the bucket. The bucket and the snapshot have the same size, a multiple of
/// 64, and `code` has as much room.
[[nodiscard]] std::optional<std::size_t> encode_changes(ConstMemory bucket, Memory snapshot, Memory code);

/// Returns false, perhaps after some changes, if `code` is cut short or reaches beyond the bucket.
[[nodiscard]] bool apply_changes(ConstMemory code, Memory bucket);

}  // namespace reshard
