#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "interface/layout/view.h"
#include "interface/support/json.h"

namespace reshard::language {

/// What an expression gives. Asking for another kind than it has throws InputError, with the config's key if it has
/// one.
class Value {
 public:
  using List = std::vector<Value>;

  /// Null.
  Value() = default;
  explicit Value(bool flag) : data_(flag) {}
  explicit Value(std::int64_t number) : data_(number) {}
  explicit Value(std::string text);
  explicit Value(List list);
  explicit Value(View view) : data_(std::move(view)) {}
  /// `json` must outlive it.
  [[nodiscard]] static Value of(const Json& json);

  [[nodiscard]] bool is_null() const { return std::holds_alternative<std::monostate>(data_); }
  [[nodiscard]] bool is_text() const { return std::holds_alternative<std::string>(data_); }
  [[nodiscard]] bool is_list() const { return std::holds_alternative<std::shared_ptr<const List>>(data_); }

  /// About how many steps it takes to copy or search it.
  [[nodiscard]] std::int64_t cost() const;

  /// As in Python.
  [[nodiscard]] bool is_true() const;
  /// The same, but not for a string, since "false" is true.
  [[nodiscard]] bool flag() const;
  /// A flag counts as 0 or 1.
  [[nodiscard]] std::int64_t number() const;
  /// A number from `least` to a limit that is far above any model's sizes.
  [[nodiscard]] std::int64_t size(std::int64_t least = 1) const;
  [[nodiscard]] const std::string& text() const;
  [[nodiscard]] const List& list() const;
  [[nodiscard]] const View& view() const;
  /// The items of a list, or the letters of a string.
  [[nodiscard]] List items() const;

  /// Itself, if it is a part of the config.
  [[nodiscard]] Value section() const;
  /// Of a part of the config. It is null if absent. `key` must outlive it.
  [[nodiscard]] Value member(const std::string& key) const;
  /// `self[index]`, of a list, a string or a part of the config.
  [[nodiscard]] Value at(const Value& index) const;

  /// Errors will call it `name`, unless it is a key of the config. `name` must outlive it.
  void call_it(std::string_view name) {
    if (key_.empty()) key_ = name;
  }

  /// Throws InputError, saying what it is and what it must be.
  [[noreturn]] void refuse(std::string_view wanted) const;

  /// Only strings, numbers and null can be compared.
  [[nodiscard]] bool operator==(const Value& other) const;

 private:
  template <class Kind>
  const Kind& as(std::string_view wanted) const;

  std::variant<std::monostate, bool, std::int64_t, std::string, std::shared_ptr<const List>, const Json*, View> data_;
  std::string_view section_;
  std::string_view key_;
};

}  // namespace reshard::language
