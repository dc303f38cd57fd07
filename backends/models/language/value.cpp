#include "backends/models/language/value.h"

#include <limits>

#include "interface/support/fail.h"

namespace reshard::language {
namespace {

// Definitions that each double the one before would otherwise fill the memory.
constexpr std::size_t kMaxLength = std::size_t{1} << 16;
// Products of two cannot overflow.
constexpr std::int64_t kMaxSize = std::numeric_limits<std::int32_t>::max();

template <class Sequence>
Sequence bounded(Sequence sequence) {
  if (sequence.size() > kMaxLength)
    fail("a list or a string has the length {}, and the limit is {}", sequence.size(), kMaxLength);
  return sequence;
}

}  // namespace

Value::Value(std::string text) : data_(bounded(std::move(text))) {}

Value::Value(List list) : data_(std::make_shared<const List>(bounded(std::move(list)))) {}

Value Value::of(const Json& json) {
  if (json.is_boolean()) return Value(json.get<bool>());
  if (json.is_string()) return Value(json.get<std::string>());
  if (json.is_number_integer() && !(json.is_number_unsigned() && json.get<std::int64_t>() < 0)) {
    return Value(json.get<std::int64_t>());
  }
  if (json.is_array()) {
    List list;
    for (const Json& item : json) list.push_back(of(item));
    return Value(std::move(list));
  }
  Value value;
  if (!json.is_null()) value.data_ = &json;
  return value;
}

void Value::refuse(std::string_view wanted) const {
  const std::string subject =
      key_.empty() ? "a value" : fmt::format("'{}{}{}'", section_, section_.empty() ? "" : ".", key_);
  std::string given = is_list() ? "a list" : "a view";
  if (is_null()) given = key_.empty() ? "null" : "missing";
  if (const auto* flag = std::get_if<bool>(&data_)) given = fmt::format("{}", *flag);
  if (const auto* number = std::get_if<std::int64_t>(&data_)) given = std::to_string(*number);
  if (is_text()) given = fmt::format("'{:.80}'", text());
  if (const auto* json = std::get_if<const Json*>(&data_)) given = (*json)->is_object() ? "an object" : (*json)->dump();
  fail("{} is {}, and must be {}", subject, given, wanted);
}

template <class Kind>
const Kind& Value::as(std::string_view wanted) const {
  const Kind* held = std::get_if<Kind>(&data_);
  if (held == nullptr) refuse(wanted);
  return *held;
}

std::int64_t Value::cost() const {
  constexpr std::int64_t kLettersInAStep = 16;
  if (is_text()) return 1 + std::ssize(text()) / kLettersInAStep;
  return is_list() ? 1 + std::ssize(list()) : 1;
}

bool Value::is_true() const { return is_text() ? !text().empty() : flag(); }

bool Value::flag() const {
  if (is_list()) return !list().empty();
  if (const auto* json = std::get_if<const Json*>(&data_)) return !(*json)->empty() && **json != 0;
  if (const auto* number = std::get_if<std::int64_t>(&data_)) return *number != 0;
  return !is_null() && as<bool>("true or false");
}

std::int64_t Value::number() const {
  if (const auto* flag = std::get_if<bool>(&data_)) return *flag ? 1 : 0;
  return as<std::int64_t>("a whole number");
}

std::int64_t Value::size(std::int64_t least) const {
  const auto size = as<std::int64_t>("a whole number");
  if (size < least || size > kMaxSize) refuse(fmt::format("between {} and {}", least, kMaxSize));
  return size;
}

const std::string& Value::text() const { return as<std::string>("a string"); }

const Value::List& Value::list() const { return *as<std::shared_ptr<const List>>("a list"); }

const View& Value::view() const { return as<View>("a view, or a tensor's name in quotes"); }

Value::List Value::items() const {
  if (!is_text()) return list();
  List letters;
  for (const char letter : text()) letters.emplace_back(std::string(1, letter));
  return letters;
}

Value Value::section() const {
  if (!as<const Json*>("an object")->is_object()) refuse("an object");
  return *this;
}

Value Value::member(const std::string& key) const {
  const Json& object = *section().as<const Json*>("an object");
  const auto found = object.find(key);
  Value value = found == object.end() ? Value() : of(*found);
  value.section_ = key_;
  value.key_ = key;
  return value;
}

Value Value::at(const Value& index) const {
  if (const auto* json = std::get_if<const Json*>(&data_)) {
    // The config's own key outlives the result, and the index may not.
    const auto found = (*json)->find(index.text());
    return found == (*json)->end() ? Value() : member(found.key());
  }
  const std::int64_t size = is_text() ? std::ssize(text()) : std::ssize(list());
  std::int64_t place = index.number();
  if (place < -size || place >= size) refuse(fmt::format("long enough for the index {}", place));
  if (place < 0) place += size;
  return is_text() ? Value(text().substr(place, 1)) : list()[place];
}

bool Value::operator==(const Value& other) const {
  if (is_null() || other.is_null()) return is_null() == other.is_null();
  if (is_text()) return text() == other.text();
  if (other.is_text()) refuse("a string");
  return number() == other.number();
}

}  // namespace reshard::language
