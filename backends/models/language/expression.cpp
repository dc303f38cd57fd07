#include "backends/models/language/expression.h"

#include <algorithm>
#include <utility>

#include "backends/models/language/functions.h"
#include "interface/support/fail.h"
#include "interface/support/text.h"

namespace reshard::language {
namespace {

constexpr std::size_t kMaxExpressionLength = 1000;
constexpr int kMaxNesting = 32;

bool is_digit(char letter) { return letter >= '0' && letter <= '9'; }

template <class... Operands>
Node node_of(Node::Kind kind, Operands... operands) {
  Node node{kind};
  node.operands.reserve(sizeof...(operands));
  (node.operands.push_back(std::move(operands)), ...);
  return node;
}

Node constant_of(Value value) { return {.constant = std::move(value)}; }

/// Recursive descent, with a function for each of Python's levels of precedence.
class Parser {
  using enum Node::Kind;

 public:
  explicit Parser(std::string_view source) : source_(source), rest_(source) {
    if (source.size() > kMaxExpressionLength) {
      fail("it has {} characters, and the limit is {}; name its parts in 'let'", source.size(), kMaxExpressionLength);
    }
  }

  Node whole() {
    Node node = parse_choice();
    skip_spaces();
    if (!rest_.empty()) expected("an operator or the end");
    return node;
  }

  Node whole_template() {
    Node node{text};
    while (true) {
      const std::string_view plain = rest_.substr(0, rest_.find('{'));
      rest_.remove_prefix(plain.size());
      node.operands.push_back(constant_of(Value(std::string(plain))));
      if (!take("{")) return node.operands.size() == 1 ? std::move(node.operands.front()) : std::move(node);
      node.operands.push_back(parse_choice());
      expect("}");
    }
  }

 private:
  [[noreturn]] void expected(std::string_view what) const {
    fail("expected {} at column {} of \"{}\"", what, source_.size() - rest_.size() + 1, source_);
  }

  void skip_spaces() { rest_.remove_prefix(std::min(rest_.find_first_not_of(' '), rest_.size())); }

  [[nodiscard]] std::string_view next_word() {
    skip_spaces();
    return {rest_.begin(), std::ranges::find_if_not(rest_, is_of_word)};
  }

  bool take(std::string_view token) {
    skip_spaces();
    return rest_.starts_with(token) && (!is_of_word(token.front()) || next_word() == token) &&
           take_prefix(rest_, token);
  }

  void expect(std::string_view token) {
    if (!take(token)) expected(fmt::format("'{}'", token));
  }

  std::string take_name() {
    const std::string_view word = next_word();
    if (word.empty() || is_digit(word.front())) expected("a name, a number or a string in single quotes");
    rest_.remove_prefix(word.size());
    return std::string(word);
  }

  template <class Parse>
  Node nested(Parse parse) {
    if (++nesting_ > kMaxNesting) fail("it is nested more than {} deep; name its parts in 'let'", kMaxNesting);
    Node node = parse();
    --nesting_;
    return node;
  }

  Node parse_choice() {
    return nested([&] {
      Node node = parse_either();
      if (!take("if")) return node;
      Node condition = parse_either();
      expect("else");
      return node_of(choice, std::move(node), std::move(condition), parse_choice());
    });
  }

  Node parse_either() {
    Node node = parse_both();
    while (take("or")) node = node_of(either, std::move(node), parse_both());
    return node;
  }

  Node parse_both() {
    Node node = parse_negation();
    while (take("and")) node = node_of(both, std::move(node), parse_negation());
    return node;
  }

  Node parse_negation() {
    return take("not") ? node_of(negation, nested([&] { return parse_negation(); })) : parse_comparison();
  }

  Node parse_comparison() {
    Node left = parse_sum();
    if (take("==")) return node_of(equal, std::move(left), parse_sum());
    if (take("!=")) return node_of(negation, node_of(equal, std::move(left), parse_sum()));
    if (take("<=")) return node_of(negation, node_of(less, parse_sum(), std::move(left)));
    if (take(">=")) return node_of(negation, node_of(less, std::move(left), parse_sum()));
    if (take("<")) return node_of(less, std::move(left), parse_sum());
    if (take(">")) return node_of(less, parse_sum(), std::move(left));
    if (take("in")) return node_of(among, std::move(left), parse_sum());
    if (!take("not")) return left;
    expect("in");
    return node_of(negation, node_of(among, std::move(left), parse_sum()));
  }

  Node parse_sum() {
    Node node = parse_product();
    while (true) {
      const bool adds = take("+");
      if (!adds && !take("-")) return node;
      node = node_of(adds ? plus : minus, std::move(node), parse_product());
    }
  }

  Node parse_product() {
    Node node = parse_signed();
    while (true) {
      if (take("*")) {
        node = node_of(times, std::move(node), parse_signed());
      } else if (take("//")) {
        node = node_of(quotient, std::move(node), parse_signed());
      } else if (take("%")) {
        node = node_of(remainder, std::move(node), parse_signed());
      } else if (rest_.starts_with('/')) {
        expected("'//', since all numbers are whole,");
      } else {
        return node;
      }
    }
  }

  Node parse_signed() {
    if (take("-")) return node_of(minus, constant_of(Value(std::int64_t{0})), nested([&] { return parse_signed(); }));
    Node node = parse_atom();
    while (true) {
      if (take(".")) {
        node = node_of(member, std::move(node));
        node.name = take_name();
      } else if (take("[")) {
        node = node_of(index, std::move(node), parse_choice());
        expect("]");
      } else {
        return node;
      }
    }
  }

  Node parse_atom() {
    if (take("(")) {
      Node node = parse_choice();
      expect(")");
      return node;
    }
    if (take("[")) return parse_items(list, "]");
    if (take("'")) {
      const std::string_view quoted = rest_.substr(0, rest_.find('\''));
      rest_.remove_prefix(quoted.size());
      expect("'");
      return parse_template(quoted);
    }
    if (const std::string_view word = next_word(); const auto number = parse_number<std::int64_t>(word)) {
      rest_.remove_prefix(word.size());
      return constant_of(Value(*number));
    }
    std::string word = take_name();
    if (word == "null") return {};
    if (word == "true" || word == "false") return constant_of(Value(word == "true"));
    if (word == "None" || word == "True" || word == "False")
      fail("write null, true and false as JSON does, not {}", word);
    if (!take("(")) return {.kind = name, .name = std::move(word)};
    Node node = parse_items(call, ")");
    node.function = &function_for(word, node.operands);
    return node;
  }

  Node parse_items(Node::Kind kind, std::string_view end) {
    Node node{kind};
    while (!take(end)) {
      if (!node.operands.empty()) expect(",");
      Node& item = node.operands.emplace_back(parse_choice());
      if (kind != call || item.kind != name || !take("=")) continue;
      item.kind = keyword;
      item.operands.push_back(parse_choice());
    }
    return node;
  }

  std::string_view source_;
  std::string_view rest_;
  int nesting_ = 0;
};

}  // namespace

Node parse_expression(std::string_view text) { return Parser(text).whole(); }

Node parse_template(std::string_view text) { return Parser(text).whole_template(); }

}  // namespace reshard::language
