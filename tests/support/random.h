#pragma once

#include <cstdint>
#include <initializer_list>
#include <random>
#include <utility>
#include <vector>

namespace reshard::test {

/// How many of `all` random cases to run. The sanitizers are ten times as slow.
constexpr int rounds(int all) {
#if defined(__SANITIZE_THREAD__) || defined(__SANITIZE_ADDRESS__)
  return (all + 3) / 4;
#else
  return all;
#endif
}

/// Draws the same values from a seed with every standard library, which <random>'s distributions do not.
class Random {
 public:
  explicit Random(std::uint64_t seed) : engine_(seed) {}

  [[nodiscard]] std::uint64_t bits() { return engine_(); }
  /// Both ends are included.
  [[nodiscard]] int between(std::int64_t low, std::int64_t high) {
    return static_cast<int>(low + bits() % (high - low + 1));
  }
  [[nodiscard]] bool one_in(int n) { return bits() % n == 0; }

  template <class Value>
  [[nodiscard]] Value pick(std::initializer_list<Value> values) {
    return values.begin()[bits() % values.size()];
  }

  template <class Value>
  void shuffle(std::vector<Value>& values) {
    for (std::size_t left = values.size(); left > 1; --left) std::swap(values[left - 1], values[bits() % left]);
  }

 private:
  std::mt19937_64 engine_;
};

}  // namespace reshard::test
