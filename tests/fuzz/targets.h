#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace reshard::test {

/// Something to try inputs on.
class FuzzTarget {
 public:
  virtual ~FuzzTarget() = default;

  /// An input that is right.
  [[nodiscard]] virtual const std::string& seed() const = 0;
  /// False if the input is refused as it should be. Whatever this throws is a fault.
  [[nodiscard]] virtual bool accepts(std::string_view input) = 0;
};

[[nodiscard]] std::vector<std::string_view> fuzz_targets();
/// Throws InputError if there is no such target.
[[nodiscard]] std::unique_ptr<FuzzTarget> fuzz_target(std::string_view target);

/// Puts a value at the edge of some range in place of one number of a pickle or a text. Changing single bytes seldom
/// gets such a value past the parser, to the arithmetic behind it.
[[nodiscard]] std::string with_extreme_number(std::string input, std::uint32_t seed);

}  // namespace reshard::test
