#pragma once

#include <cstdint>
#include <ranges>
#include <type_traits>

namespace reshard {

/// A Hasher makes a 64-bit digest of a sequence of values, for telling whether two processes hold the same ones.
class Hasher {
 public:
  /// Takes values without padding bytes, and contiguous ranges of them.
  template <class... Values>
  Hasher& add(const Values&... values) {
    (add_one(values), ...);
    return *this;
  }

  [[nodiscard]] std::uint64_t digest() const { return state_; }

 private:
  template <class Value>
  void add_one(const Value& value) {
    if constexpr (std::ranges::contiguous_range<Value>) {
      using Element = std::ranges::range_value_t<Value>;
      static_assert(std::has_unique_object_representations_v<Element>);
      add_bytes(std::ranges::data(value), std::ranges::size(value) * sizeof(Element));
    } else {
      static_assert(std::has_unique_object_representations_v<Value>);
      add_bytes(&value, sizeof(value));
    }
  }

  void add_bytes(const void* data, std::size_t size);

  std::uint64_t state_ = 0;
};

}  // namespace reshard
