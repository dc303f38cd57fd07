#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "backends/models/language/definition.h"
#include "backends/models/language/value.h"

namespace reshard::language {

/// What all the scopes of one walk through a family share.
struct Environment {
  std::string origin;  ///< What errors call the config.
  /// Blocks are looked for in each in turn.
  std::vector<const Definition*> definitions = {};
  /// The names that reshard gives: `config`, and what is not in it.
  std::map<std::string, Value, std::less<>> facts = {};
  std::function<bool(const std::string&)> stored = {};
  /// Gives the hub's tensor of a name, or null. Only views need it.
  std::function<const Tensor*(const std::string&)> tensor = {};
};

/// A Scope is the inside of a group, or one round of it: what names mean there, and which prefixes tensors get.
/// It remembers what it has worked out, so it is for one thread.
class Scope : public std::enable_shared_from_this<Scope> {
 public:
  using Pointer = std::shared_ptr<const Scope>;

  /// The outermost, with the `let` and the `config` of `family`. Both arguments must outlive it.
  [[nodiscard]] static Pointer of(const Environment& environment, const Definition& family);
  /// The inside of `group`, with its counter at `round`.
  [[nodiscard]] Pointer enter(const Entry& group, std::int64_t round = 0) const;
  /// The same place, with another part of the config.
  [[nodiscard]] Pointer with_config(const Field& config) const;
  /// The same place, with `let` added, and with `star` for the `*` in names. Both must outlive it.
  /// Its steps are counted anew.
  [[nodiscard]] Pointer with(const Fields* let, std::string_view star = "weight") const;

  [[nodiscard]] const Environment& environment() const { return environment_; }

  /// Evaluates `expression`, and gives the value to `read`. Errors of both name the config and the family's field.
  template <class Read>
  auto get(const Expression& expression, Read read) const {
    try {
      return std::invoke(read, evaluate(expression.node, {}));
    } catch (const InputError& error) {
      rethrow_at(expression, error);
    }
  }
  /// False if the field is left out.
  [[nodiscard]] bool flag(const Field& field) const { return field && get(*field, &Value::flag); }
  [[nodiscard]] std::int64_t size(const Field& field, std::int64_t least = 1) const;
  [[nodiscard]] std::string text(const Field& field) const { return get(*field, &Value::text); }
  /// An expression for what `name` means here, which must be in a `let`.
  [[nodiscard]] Field named(std::string_view name) const;

  /// With the prefixes. A `*` stays.
  [[nodiscard]] std::string on_hub(std::string_view name) const;
  [[nodiscard]] std::string in_megatron(std::string_view name) const;

  /// Counts work, and throws InputError once there has been far more than any model needs.
  void take_steps(std::int64_t steps) const;

  [[nodiscard]] bool is_stored(std::string_view name) const;
  /// Of a view, or of a tensor's name.
  [[nodiscard]] View view_of(const Value& value) const;

  /// Whether anything but the prefixes has depended on the counter, so that another round might give other tensors.
  [[nodiscard]] bool is_special() const { return is_special_; }
  /// Says that it has, for every group around.
  void make_special() const;

  explicit Scope(const Environment& environment) : environment_(environment) {}
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;
  ~Scope() = default;

 private:
  /// The definition that is being evaluated. Within it, its own name means the next outer one.
  struct Caller {
    const Scope* scope = nullptr;
    std::string_view name = {};
    int depth = 0;
  };

  [[nodiscard]] std::shared_ptr<Scope> child() const;
  [[nodiscard]] Value evaluate(const Node& node, Caller caller) const;
  [[nodiscard]] Value work_out(const Node& node, Caller caller) const;
  [[nodiscard]] Value call(const Node& node, Caller caller) const;
  [[nodiscard]] Value look_up(const std::string& name, Caller caller) const;
  [[noreturn]] void rethrow_at(const Expression& expression, const InputError& error) const;

  const Environment& environment_;
  Pointer parent_;
  const Fields* let_ = nullptr;
  std::string_view counter_;
  std::int64_t round_ = 0;
  Value config_;
  std::string hub_;
  std::string megatron_;
  std::string_view star_ = "weight";
  std::int64_t own_steps_ = 0;
  std::int64_t* steps_ = &own_steps_;  ///< Or those of a scope around it.
  mutable bool is_special_ = false;
  mutable std::vector<std::pair<const Expression*, Value>> known_;
};

/// Whether `name` stands for a weight and a bias.
[[nodiscard]] inline bool has_star(std::string_view name) { return name.ends_with(".*"); }

/// With `star` in place of any `*` at the end.
[[nodiscard]] inline std::string with_star(std::string name, std::string_view star) {
  if (has_star(name)) name.replace(name.size() - 1, 1, star);
  return name;
}

}  // namespace reshard::language
