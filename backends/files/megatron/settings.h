#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "backends/files/torch/pickle.h"
#include "backends/models/config.h"
#include "backends/models/model.h"

namespace reshard::files {

/// The whole numbers and flags (as 0 or 1) that a Megatron run saved of its arguments or its model's config.
class MegatronSettings {
 public:
  /// From the `args` of a state that Megatron saved in `file`; none if it has none.
  [[nodiscard]] static MegatronSettings of_state(Value state, const std::filesystem::path& file);
  /// From what verl and Megatron-Bridge save instead, in or near `folder`; none if there is nothing.
  [[nodiscard]] static MegatronSettings near(const std::filesystem::path& folder);

  [[nodiscard]] bool empty() const { return values_.empty(); }
  [[nodiscard]] std::optional<std::int64_t> find(std::string_view name) const;

  /// Throws InputError if weights saved under these settings could have the shapes of `model`, but not its meaning.
  void require_fit(const Model& model, const Config& config) const;

 private:
  void read_json(const std::filesystem::path& path);
  void read_yaml(const std::filesystem::path& path);

  std::string origin_;
  std::map<std::string, std::int64_t, std::less<>> values_;
};

}  // namespace reshard::files
