#pragma once

#include <cstdint>
#include <filesystem>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <nlohmann/json_fwd.hpp>

#include <reshard/dtype.h>

namespace reshard {

/// A Config is a Hugging Face config.json, from transformers 4 or 5. A null value counts as absent.
/// Every error is an InputError that names the file and the key.
class Config {
 public:
  /// `origin` is what errors call the text.
  Config(std::string_view text, std::string origin);
  /// Reads a file, or the config.json in a folder.
  [[nodiscard]] static Config read(const std::filesystem::path& path);

  [[nodiscard]] const std::string& origin() const { return origin_; }
  [[nodiscard]] const std::string& text() const;
  [[nodiscard]] const nlohmann::json& json() const;

  /// Like json(), but with nothing lost, to be edited and given to with().
  [[nodiscard]] nlohmann::json settings() const;
  /// A config of the same origin. Its text is the original, if that has the same settings.
  [[nodiscard]] Config with(const nlohmann::json& settings) const;

  [[nodiscard]] bool has(const char* key) const;
  /// The count under the first of `keys` that is there; later keys are other releases' names for it.
  [[nodiscard]] std::optional<std::int64_t> find_count(std::initializer_list<const char*> keys) const;
  /// The same, for a count that must be there and be positive.
  [[nodiscard]] std::int64_t size(std::initializer_list<const char*> keys) const;
  [[nodiscard]] std::vector<std::int64_t> counts(const char* key) const;
  [[nodiscard]] bool flag(const char* key, bool if_absent = false) const;
  /// Empty if absent. Of a list, such as "architectures", the first entry.
  [[nodiscard]] std::string text(const char* key) const;

  /// The first of "architectures", without the prefix that FSDP2 gives to a class.
  [[nodiscard]] std::string architecture() const;
  [[nodiscard]] std::optional<DType> dtype() const;

  /// The text to store beside weights of type `dtype`. It is the original, if that already says so.
  [[nodiscard]] std::string text_for(std::optional<DType> dtype) const;

 private:
  struct Document;

  std::shared_ptr<const Document> document_;
  std::string origin_;
};

}  // namespace reshard
