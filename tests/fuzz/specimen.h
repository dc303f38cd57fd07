#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "files/forge.h"
#include "support/scratch.h"

namespace reshard::test {

/// One file of one of the test checkpoints. A fuzzer's input takes its place, so it reaches a parser and
/// everything that trusts the parser's results.
struct FuzzTarget {
  std::string_view name;
  std::string_view checkpoint;
  std::string_view file;
  bool pickle_only = false;    ///< The input is just the pickle in that archive, so that its length is free to change.
  std::string_view seed = {};  ///< For a file that the checkpoint lacks.
};

[[nodiscard]] std::span<const FuzzTarget> fuzz_targets();

/// Puts a value at the edge of some range in place of one number of a pickle or a text. Changing single bytes seldom
/// gets such a value past the parser, to the arithmetic behind it.
[[nodiscard]] std::string with_extreme_number(std::string input, std::uint32_t seed);

/// A copy of a target's checkpoint, to try inputs on.
class Specimen {
 public:
  /// Throws InputError if there is no such target.
  explicit Specimen(std::string_view target);

  /// The input that leaves the checkpoint as it was.
  [[nodiscard]] const std::string& seed() const { return seed_; }

  /// Opens the checkpoint with `input` in place, and reads the end of each buffer. False if it is refused with
  /// an InputError. Any other error is a fault, and so is one that comes after it was accepted.
  [[nodiscard]] bool accepts(std::string_view input);

 private:
  FuzzTarget target_;
  Scratch scratch_;
  std::filesystem::path folder_;
  std::string seed_;
  std::vector<Record> records_;  ///< With `pickle_only`: the pickle, then the storages.
};

}  // namespace reshard::test
