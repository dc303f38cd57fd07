#include "backends/models/hub/name_pattern.h"

#include <algorithm>
#include <cctype>

namespace reshard::hub {
namespace {

bool is_alphanumeric(char letter) { return std::isalnum(static_cast<unsigned char>(letter)) != 0; }

bool is_wildcard(char letter) { return letter == '#' || letter == '*'; }

}  // namespace

NamePattern::NamePattern(std::string_view text)
    : anchored_(text.starts_with('^')),
      text_(text.substr(anchored_ ? 1 : 0)),
      plain_(std::ranges::find_if(text_, is_wildcard) - text_.begin()) {}

std::optional<NamePattern::Match> NamePattern::find(std::string_view name) const {
  const std::string_view start(text_.data(), plain_);
  const std::string_view searched = anchored_ ? name.substr(0, plain_) : name;
  for (std::size_t at = searched.find(start); at != std::string_view::npos; at = searched.find(start, at + 1)) {
    if (Match match{at, at + plain_}; matches_from(plain_, name, match)) return match;
  }
  return std::nullopt;
}

/// Extends `match` by the pattern from its character `from` on.
bool NamePattern::matches_from(std::size_t from, std::string_view name, Match& match) const {
  for (; from < text_.size() && !is_wildcard(text_[from]); ++from, ++match.end) {
    if (match.end == name.size() || name[match.end] != text_[from]) return false;
  }
  const std::string_view rest = name.substr(match.end);
  if (from == text_.size()) {
    return text_.empty() || rest.empty() || !is_alphanumeric(text_.back()) ||
           !(is_alphanumeric(rest.front()) || rest.front() == '_');
  }
  const std::size_t begin = match.end;
  const std::size_t digits = std::min(rest.find_first_not_of("0123456789"), rest.size());
  for (std::size_t length = text_[from] == '#' ? digits : rest.size(); length > 0; --length) {
    match.end = begin + length;
    if (!matches_from(from + 1, name, match)) continue;
    match.wildcards.emplace(match.wildcards.begin(), rest.substr(0, length));
    return true;
  }
  return false;
}

std::string NamePattern::replace(std::string_view name, const Match& match) const {
  std::string result(name.substr(0, match.begin));
  std::size_t used = 0;
  for (const char letter : text_) {
    if (is_wildcard(letter) && used < match.wildcards.size()) {
      result += match.wildcards[used++];
    } else {
      result += letter;
    }
  }
  return result.append(name.substr(match.end));
}

}  // namespace reshard::hub
