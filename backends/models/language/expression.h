// This parses the expressions of docs/families.md. A Scope evaluates them.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "backends/models/language/value.h"

namespace reshard::language {

struct Function;

struct Node {
  enum class Kind : std::uint8_t {
    constant,
    name,
    member,
    index,
    list,
    text,  ///< The operands, printed one after another.
    call,
    keyword,  ///< An argument of a call that is given by `name`.
    choice,   ///< The operands are in the order written: `a if c else b`.
    either,
    both,
    negation,
    equal,
    less,
    among,
    plus,
    minus,
    times,
    quotient,
    remainder,
  };

  Kind kind = Kind::constant;
  std::vector<Node> operands = {};
  std::string name = {};
  Value constant = {};
  const Function* function = nullptr;
};

[[nodiscard]] constexpr bool is_of_word(char letter) {
  return (letter >= 'a' && letter <= 'z') || letter == '_' || (letter >= '0' && letter <= '9') ||
         (letter >= 'A' && letter <= 'Z');
}

/// These throw InputError, with the column, if `text` is malformed.
[[nodiscard]] Node parse_expression(std::string_view text);
/// For text with expressions in braces.
[[nodiscard]] Node parse_template(std::string_view text);

/// What a field of a family holds.
struct Expression {
  Node node;
  std::string place;  ///< For errors, such as "family 'llama': blocks.mlp[2].shape".
};

}  // namespace reshard::language
