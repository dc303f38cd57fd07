#include "backends/models/language/scope.h"

#include <algorithm>

#include "backends/models/language/functions.h"
#include "interface/support/fail.h"

namespace reshard::language {
namespace {

constexpr int kMaxDepth = 100;
// About a second. Kimi-K2 takes a twentieth of it.
constexpr std::int64_t kMaxSteps = std::int64_t{1} << 24;

/// It already names the field at fault.
struct PlacedError : InputError {
  using InputError::InputError;
};

std::int64_t calculate(Node::Kind kind, const Value& left, const Value& right) {
  const std::int64_t a = left.number();
  const std::int64_t b = right.number();
  std::int64_t result = 0;
  bool overflows = false;
  if (kind == Node::Kind::plus) {
    overflows = __builtin_add_overflow(a, b, &result);
  } else if (kind == Node::Kind::minus) {
    overflows = __builtin_sub_overflow(a, b, &result);
  } else if (kind == Node::Kind::times) {
    overflows = __builtin_mul_overflow(a, b, &result);
  } else {
    // Only positive divisors, with Python's rounding.
    const std::int64_t divisor = within("as a divisor", [&] { return right.size(); });
    const bool borrows = a % divisor < 0;
    result = kind == Node::Kind::quotient ? a / divisor - (borrows ? 1 : 0) : a % divisor + (borrows ? divisor : 0);
  }
  if (overflows) fail("{} and {} give a number that is too large", a, b);
  return result;
}

Value combine(Node::Kind kind, const Value& left, const Value& right) {
  using enum Node::Kind;
  if (kind == index) return left.at(right);
  if (kind == equal) return Value(left == right);
  if (kind == less) return Value(left.number() < right.number());
  if (kind == among) {
    if (right.is_text()) return Value(right.text().find(left.text()) != std::string::npos);
    return Value(std::ranges::any_of(right.list(), [&](const Value& item) { return item == left; }));
  }
  if (kind == plus && left.is_text()) return Value(left.text() + right.text());
  if (kind == plus && left.is_list()) {
    Value::List items = left.list();
    items.insert(items.end(), right.list().begin(), right.list().end());
    return Value(std::move(items));
  }
  return Value(calculate(kind, left, right));
}

std::string with_prefix(const std::string& prefix, std::string_view name) {
  if (name.starts_with('/')) return std::string(name.substr(1));
  std::string whole;
  whole.reserve(prefix.size() + name.size());
  return std::move(whole.append(prefix).append(name));
}

}  // namespace

Scope::Pointer Scope::of(const Environment& environment, const Definition& family) {
  auto outside = std::make_shared<Scope>(environment);
  outside->let_ = &family.let;
  outside->config_ = environment.facts.at("config");
  return family.config ? outside->with_config(family.config) : outside;
}

Scope::Pointer Scope::with_config(const Field& config) const {
  const std::shared_ptr<Scope> inside = child();
  inside->config_ = get(*config, &Value::section);
  return inside;
}

std::shared_ptr<Scope> Scope::child() const {
  auto inside = std::make_shared<Scope>(environment_);
  inside->parent_ = shared_from_this();
  inside->steps_ = steps_;
  inside->config_ = config_;
  inside->hub_ = hub_;
  inside->megatron_ = megatron_;
  return inside;
}

Scope::Pointer Scope::enter(const Entry& group, std::int64_t round) const {
  const std::shared_ptr<Scope> inside = child();
  inside->let_ = &group.let;
  inside->counter_ = group.counter;
  inside->round_ = round;
  if (group.config) inside->config_ = get(*group.config, &Value::section);
  for (const auto& [field, prefix] : {std::pair{&group.hub, &inside->hub_}, {&group.megatron, &inside->megatron_}}) {
    if (!*field) continue;
    const std::string name = inside->text(*field);
    if (name.starts_with('/')) make_special();
    *prefix = with_prefix(*prefix, name);
    if (!prefix->empty()) require_plain(*prefix, (*field)->place);
  }
  inside->known_.clear();
  inside->is_special_ = false;
  return inside;
}

Scope::Pointer Scope::with(const Fields* let, std::string_view star) const {
  const std::shared_ptr<Scope> inside = child();
  inside->let_ = let;
  inside->star_ = star;
  inside->steps_ = &inside->own_steps_;
  return inside;
}

void Scope::rethrow_at(const Expression& expression, const InputError& error) const {
  if (dynamic_cast<const PlacedError*>(&error) != nullptr) throw PlacedError(error.what());
  const std::string family = fmt::format("family '{}'", environment_.definitions.back()->name);
  fail<PlacedError>("{}: {} ({}{})", environment_.origin, error.what(), expression.place,
                    expression.place.starts_with(family) ? "" : ", for the " + family);
}

void Scope::take_steps(std::int64_t steps) const {
  if ((*steps_ += steps) <= kMaxSteps) return;
  fail("working the model out takes more than the limit of {} steps; check each 'count'", kMaxSteps);
}

std::int64_t Scope::size(const Field& field, std::int64_t least) const {
  return get(*field, [&](const Value& value) { return value.size(least); });
}

Field Scope::named(std::string_view name) const {
  for (const Scope* scope = this; scope != nullptr; scope = scope->parent_.get()) {
    if (scope->let_ == nullptr) continue;
    if (const auto found = scope->let_->find(name); found != scope->let_->end()) {
      return std::make_shared<Expression>(
          Expression{{.kind = Node::Kind::name, .name = found->first}, found->second->place});
    }
  }
  fail("'{}' must be defined in 'let'", name);
}

std::string Scope::on_hub(std::string_view name) const {
  if (name.starts_with('/')) make_special();
  return with_prefix(hub_, name);
}

std::string Scope::in_megatron(std::string_view name) const {
  if (name.starts_with('/')) make_special();
  return with_prefix(megatron_, name);
}

bool Scope::is_stored(std::string_view name) const {
  make_special();
  return environment_.stored && environment_.stored(with_star(on_hub(name), star_));
}

View Scope::view_of(const Value& value) const {
  if (!value.is_text()) return value.view();
  const std::string name = with_star(on_hub(value.text()), star_);
  const Tensor* tensor = environment_.tensor ? environment_.tensor(name) : nullptr;
  if (tensor == nullptr)
    fail("a view is of {}, but no entry has that in 'hub'; correct the name or the condition", name);
  // A tied tensor goes by another's name, which need not have this prefix.
  if (tensor->name != name) make_special();
  return View(*tensor);
}

void Scope::make_special() const {
  for (const Scope* scope = this; scope != nullptr; scope = scope->parent_.get()) scope->is_special_ = true;
}

Value Scope::look_up(const std::string& name, Caller caller) const {
  for (const Scope* scope = name == caller.name ? caller.scope : this; scope != nullptr; scope = scope->parent_.get()) {
    if (scope->let_ != nullptr && (scope != caller.scope || name != caller.name)) {
      if (const auto found = scope->let_->find(name); found != scope->let_->end()) {
        const Expression& expression = *found->second;
        const auto known = std::ranges::find(known_, &expression, &decltype(known_)::value_type::first);
        take_steps(known - known_.begin());
        if (known != known_.end()) return known->second;
        try {
          Value value = evaluate(expression.node, {scope, found->first, caller.depth});
          value.call_it(found->first);
          if (expression.node.kind != Node::Kind::constant) known_.emplace_back(&expression, value);
          return value;
        } catch (const InputError& error) {
          rethrow_at(expression, error);
        }
      }
    }
    if (scope->counter_ == name) {
      scope->is_special_ = true;
      return Value(scope->round_);
    }
  }
  const auto fact = environment_.facts.find(name);
  return fact == environment_.facts.end() ? config_.member(name) : fact->second;
}

Value Scope::call(const Node& node, Caller caller) const {
  Arguments arguments{*this};
  for (const Node& argument : node.operands) {
    if (argument.kind != Node::Kind::keyword) {
      arguments.values.push_back(evaluate(argument, caller));
    } else if (argument.name == "axis") {
      arguments.axis = evaluate(argument.operands[0], caller).size(0);
    } else {
      arguments.groups = evaluate(argument.operands[0], caller).size();
    }
  }
  take_steps(arguments.groups * std::ssize(arguments.values));
  return node.function->call(arguments);
}

Value Scope::evaluate(const Node& node, Caller caller) const {
  if (++caller.depth > kMaxDepth) {
    fail("names in 'let' are defined by each other, or more than {} deep; define one of them without the others",
         kMaxDepth);
  }
  Value value = work_out(node, caller);
  take_steps(value.cost());
  return value;
}

Value Scope::work_out(const Node& node, Caller caller) const {
  const auto operand = [&](std::size_t place) { return evaluate(node.operands[place], caller); };
  switch (node.kind) {
    using enum Node::Kind;
    case constant:
      return node.constant;
    case name:
      return look_up(node.name, caller);
    case member:
      return operand(0).member(node.name);
    case list: {
      Value::List items;
      for (const Node& item : node.operands) items.push_back(evaluate(item, caller));
      return Value(std::move(items));
    }
    case text: {
      std::string joined;
      for (const Node& part : node.operands) {
        const Value value = evaluate(part, caller);
        joined += value.is_text() ? value.text() : std::to_string(value.number());
      }
      return Value(std::move(joined));
    }
    case Node::Kind::call:
      return this->call(node, caller);
    case choice:
      return operand(operand(1).is_true() ? 0 : 2);
    case either:
    case both: {
      Value left = operand(0);
      return left.is_true() == (node.kind == either) ? std::move(left) : operand(1);
    }
    case negation:
      return Value(!operand(0).is_true());
    default: {
      const Value left = operand(0);
      return combine(node.kind, left, operand(1));
    }
  }
}

}  // namespace reshard::language
