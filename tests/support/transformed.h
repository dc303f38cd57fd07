#pragma once

#include <map>
#include <string>
#include <vector>

#include "support/fixture.h"

// The reference for updates that add a constant, dequantise, merge LoRA or quantise. It works on whole tensors, by the
// definitions.

namespace reshard::test {

class Transformed {
 public:
  /// Draws the values of `version` for the source, and works out the target's.
  Transformed(const Side& source, const Side& target, Version version, bool power_of_two_scales = false);

  [[nodiscard]] Version version() const { return version_; }

  /// Like Fixture::train.
  void train(Fixture& fixture) const;
  /// "right" if every sink has committed the version and holds it, and every source is released; else the fault.
  [[nodiscard]] std::string verdict(Fixture& fixture) const;

 private:
  using Values = std::vector<float>;

  Version version_;
  std::map<std::string, Values> source_;
  std::map<std::string, Values> target_;
};

}  // namespace reshard::test
