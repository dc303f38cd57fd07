#pragma once

#include <cstdint>
#include <string>

namespace reshard {

/// A Digest names a set of weights, whatever their layout. docs/digest.md defines it.
struct Digest {
  std::uint32_t high = 0;
  std::uint32_t low = 0;

  bool operator==(const Digest&) const = default;
};

/// The definition's version and 16 hexadecimal digits, such as "1:09f3c2d1e4b5a678".
[[nodiscard]] std::string to_string(Digest digest);

}  // namespace reshard
