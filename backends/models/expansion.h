#pragma once

#include <map>
#include <string>
#include <vector>

#include "backends/models/language/scope.h"
#include "backends/models/model.h"

namespace reshard {

/// An Expansion is what a family gives for one config, but for the weights. Copies of a Model share it.
struct Expansion {
  Expansion(const Family& described_by, Config described, Variant given);

  /// For a walk through the family. It points into this.
  [[nodiscard]] language::Environment environment() const;

  const Family& family;
  Config config;
  Json completed;  ///< The config with the family's defaults.
  Variant variant;

  Dimensions dimensions;
  std::vector<std::string> layers;
  /// A hash table of the weights' places, by name, with -1 in empty slots. It is flat, as planning looks up each often.
  std::vector<int> places;
  std::map<std::string, std::string> aliases;
  std::multimap<std::string, std::string> copies;
};

}  // namespace reshard
