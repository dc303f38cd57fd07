#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "backends/models/language/definition.h"
#include "backends/models/language/scope.h"

namespace reshard::language {

/// The most tensors or parameters of a model. Kimi-K2 has about 70,000.
constexpr std::int64_t kMaxEntries = std::int64_t{1} << 20;

/// A Walk goes through groups, makes their checks, and visits every other entry whose condition holds.
class Walk {
 public:
  Walk() = default;
  Walk(const Walk&) = delete;
  Walk& operator=(const Walk&) = delete;
  virtual ~Walk() = default;

 protected:
  void walk_block(std::string_view name, const Scope& scope);
  /// One round of `group`, whose inside `scope` is.
  void walk_inside(const Entry& group, const Scope& scope);

  /// Throws InputError once a walk has taken too many.
  static void take_step(const Entry& entry, const Scope& scope);

  virtual void visit(const Entry& entry, const Scope& scope) = 0;
  /// For a group that has `for`.
  virtual void repeat(const Entry& group, const Scope& outside, std::int64_t count);

 private:
  void walk(const std::vector<Entry>& entries, const Scope& scope);

  std::vector<std::string_view> open_;  ///< The blocks that are being walked. A list of entries has no name.
};

}  // namespace reshard::language
