#include "backends/checkpoints/torch/pickle.h"

#include <array>

#include "interface/support/fail.h"

namespace reshard::checkpoints {

Value Pickle::root() const { return {*this, root_}; }

void Pickle::spend(std::size_t steps) const {
  allowance_ -= static_cast<std::int64_t>(steps);
  if (allowance_ < 0) fail("the pickle uses its values over again far more often than a checkpoint does");
}

Pickle::Kind Value::kind() const { return cell_ >= kSmall ? Kind::integer : node().kind; }

std::string Value::describe() const {
  static constexpr std::array kWords{"None",     "an integer", "a string",
                                     "a tuple",  "a list",     "a dict",
                                     "a global", "an object",  "a float, bytes or a long string"};
  const std::string words = kWords.at(static_cast<std::size_t>(kind()));
  return name().empty() ? words : fmt::format("{} ({})", words, name());
}

void Value::expect(bool holds, std::string_view wanted) const {
  if (!holds) fail("expected {} in the pickle, not {}", wanted, describe());
}

Value Value::part(std::size_t index) const {
  pickle_->spend(1);
  return {*pickle_, pickle_->cells_[node().begin + index]};
}

std::string_view Value::letters() const {
  pickle_->spend(node().size / 16);
  return std::string_view(pickle_->text_).substr(node().begin, node().size);
}

std::int64_t Value::integer() const {
  expect(kind() == Kind::integer, "an integer");
  if (cell_ >= kSmall) return cell_ - kSmall;
  return static_cast<std::int64_t>(std::uint64_t{part(1).cell_} << 32 | part(0).cell_);
}

std::string_view Value::text() const {
  expect(kind() == Kind::text, "a string");
  return letters();
}

std::string_view Value::name() const {
  const Value named = kind() == Kind::object ? part(kMaker) : *this;
  return named.kind() == Kind::global ? named.letters() : std::string_view();
}

std::size_t Value::size() const {
  expect(kind() == Kind::tuple || kind() == Kind::list, "a tuple or a list");
  return node().size;
}

Value Value::operator[](std::size_t index) const {
  if (index >= size()) fail("expected {} or more items in the pickle, not {}", index + 1, size());
  return part(index);
}

std::vector<Value> Value::items() const {
  std::vector<Value> all;
  all.reserve(size());
  for (std::size_t index = 0; index < node().size; ++index) all.push_back(part(index));
  return all;
}

std::vector<std::int64_t> Value::integers() const {
  std::vector<std::int64_t> all(size());
  for (std::size_t index = 0; index < all.size(); ++index) all[index] = part(index).integer();
  return all;
}

std::vector<std::pair<Value, Value>> Value::entries() const {
  const Value dict = kind() == Kind::object ? part(kItems) : *this;
  if (dict.is_none() && name() == "collections.OrderedDict") return {};
  expect(dict.kind() == Kind::dict, "a dict");
  std::vector<std::pair<Value, Value>> all;
  all.reserve(dict.node().size / 2);
  for (std::size_t key = 0; key < dict.node().size; key += 2) all.emplace_back(dict.part(key), dict.part(key + 1));
  return all;
}

Value Value::arguments() const {
  expect(kind() == Kind::object, "an object");
  return part(kArguments);
}

Value Value::state() const {
  expect(kind() == Kind::object, "an object");
  return part(kState);
}

std::optional<Value> Value::look_up(std::string_view key) const {
  if (kind() != Kind::dict) return std::nullopt;
  // Of equal keys, the last counts.
  for (std::size_t end = node().size; end > 0; end -= 2) {
    const Value candidate = part(end - 2);
    if (candidate.kind() != Kind::text || candidate.letters() != key) continue;
    const Value value = part(end - 1);
    return value.is_none() ? std::nullopt : std::optional(value);
  }
  return std::nullopt;
}

std::optional<Value> Value::find(std::string_view key) const {
  const bool object = kind() == Kind::object;
  if (const std::optional<Value> entry = object ? part(kItems).look_up(key) : std::nullopt) return entry;
  const Value attributes = object ? state() : *this;
  if (attributes.kind() != Kind::tuple || attributes.size() != 2) return attributes.look_up(key);
  // A class with __slots__ has two dicts for its state.
  const std::optional<Value> slot = attributes[1].look_up(key);
  return slot ? slot : attributes[0].look_up(key);
}

Value Value::at(std::string_view key) const {
  const std::optional<Value> value = find(key);
  if (!value) fail("{} in the pickle has no '{}'", describe(), key);
  return *value;
}

}  // namespace reshard::checkpoints
