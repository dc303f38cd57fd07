#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace reshard::hub {

/// A NamePattern finds a stretch of a tensor's name. In it, `#` is a number, `*` is any text, and a leading `^` is the
/// start. If it ends in a letter or digit, it ends where a word does: "mlp.gate" is not found in "mlp.gate_proj".
class NamePattern {
 public:
  struct Match {
    std::size_t begin = 0;
    std::size_t end = 0;
    std::vector<std::string> wildcards = {};

    [[nodiscard]] bool covers(const Match& other) const { return begin <= other.begin && other.end <= end; }
  };

  explicit NamePattern(std::string_view text);

  /// The first match.
  [[nodiscard]] std::optional<Match> find(std::string_view name) const;

  /// `name`, with this pattern and the match's wildcards in place of what was matched.
  [[nodiscard]] std::string replace(std::string_view name, const Match& match) const;

  /// Without the `^`.
  [[nodiscard]] const std::string& text() const { return text_; }

 private:
  bool matches_from(std::size_t from, std::string_view name, Match& match) const;

  bool anchored_;
  std::string text_;
  std::size_t plain_;  ///< How many characters come before the first wildcard.
};

}  // namespace reshard::hub
