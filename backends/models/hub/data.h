// This reads the data that README.md describes.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "backends/models/config.h"
#include "backends/models/hub/name_pattern.h"
#include "interface/support/json.h"

namespace reshard::hub {

/// The tensors `held`, in memory, are what `steps` make of the tensors `hub`. With no steps, it is one renamed.
struct Rule {
  std::vector<NamePattern> held;
  std::vector<NamePattern> hub;
  Json steps = Json::array();
  // README.md has the meaning of these.
  bool last = false;
  bool if_like = false;
  bool or_stacked = false;
  std::optional<std::size_t> hidden_axis = {};

  [[nodiscard]] bool is_rename() const { return steps.empty(); }
  [[nodiscard]] bool stacks() const { return !steps.empty() && steps.front().at(0) == "stack"; }
};

/// A model, or one within it, and the rules for the rest of the names that start with `prefix`, in their order.
struct Part {
  std::string prefix;
  std::vector<Rule> rules;
  std::optional<std::string> unknown_type = {};  ///< Its model_type, if there is no data for that.
};

class Data {
 public:
  /// `more` is JSON with "models" and "conversions", which go before the built-in ones. It may be empty.
  explicit Data(std::string_view more = {});

  /// Null for a type that is not known.
  [[nodiscard]] Json model(const std::string& model_type) const;
  [[nodiscard]] std::vector<Rule> rules(const std::string& key) const;
  /// Outermost first. A type that only has a family gets the usual rules for the names of its experts.
  [[nodiscard]] std::vector<Part> parts(const Config& config) const;

 private:
  [[nodiscard]] Json find(const std::string& table, const std::string& key) const;
  void add_parts(const Json& entry, const std::string& class_name, const Json& config, const std::string& prefix,
                 std::vector<Part>& parts) const;

  Json more_;
};

/// That of the config's family, if it has one, since a family is also found by its architecture.
[[nodiscard]] std::string model_type_of(const Config& config);

/// The config of the language model, which may be all of `config`.
[[nodiscard]] Config text_config_of(const Config& config);

/// The texts of newer.json and transformers.json.
[[nodiscard]] std::string_view built_in_data();

}  // namespace reshard::hub
