// These make Views of the rules that do more than rename.
#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "backends/models/config.h"
#include "backends/models/hub/data.h"
#include "interface/layout/view.h"

namespace reshard::hub {

/// The name of the tensor that is a rule's `hub[pattern]`, with `number` for its `#`.
using NameOf = std::function<std::string(std::size_t pattern, std::int64_t number)>;

/// A ViewMaker works out each geometry once, since a model's layers are mostly alike.
class ViewMaker {
 public:
  /// `config` and the rules that it is given must outlive it.
  explicit ViewMaker(const Config& config) : config_(config) {}

  /// The view of the tensor `rule.held[which]`, given the shapes of all of `rule.held`.
  /// Throws InputError if they do not fit the steps or the config, or a step computes its result.
  [[nodiscard]] View view_of_held(const Rule& rule, const std::vector<Shape>& shapes, std::size_t which,
                                  const NameOf& name_of);

 private:
  using Member = std::pair<std::size_t, std::int64_t>;  ///< The arguments of a NameOf.

  struct Made {
    View view;
    std::vector<Member> members;  ///< For each of its tensors.
  };

  const Config& config_;
  std::map<std::tuple<const Rule*, std::size_t, std::vector<Shape>>, Made> made_;
};

/// The other way round, for a rule that stacks: one expert's tensor `rule.hub[which]`, as a view of the stack.
[[nodiscard]] View view_of_expert(const Rule& rule, const Shape& shape, std::size_t which, std::string_view expert,
                                  const Config& config, std::string stack_name);

}  // namespace reshard::hub
