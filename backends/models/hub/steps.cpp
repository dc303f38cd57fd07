#include "backends/models/hub/steps.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <optional>
#include <utility>

#include "interface/layout/geometry.h"
#include "interface/support/text.h"

namespace reshard::hub {
namespace {

constexpr std::int64_t kMaxStacked = std::int64_t{1} << 16;

using Shapes = std::vector<Shape>;
using Views = std::vector<View>;

/// Works back from the shapes in memory to the hub's tensors, and then forward again to views of those.
class Steps {
 public:
  Steps(const Rule& rule, const Config& config, const NameOf& name_of)
      : rule_(rule), config_(config), name_of_(name_of) {}

  /// What the first `count` steps give, which has `shapes`.
  [[nodiscard]] Views after(std::size_t count, const Shapes& shapes) const {
    if (count == 0) return hub_tensors(shapes);
    using Step = Views (Steps::*)(std::size_t, const Json&, const Shapes&) const;
    static const std::map<std::string, Step> kSteps{{"stack", &Steps::stack},
                                                    {"join", &Steps::join},
                                                    {"split", &Steps::split},
                                                    {"join_numbered", &Steps::join_numbered},
                                                    {"transpose", &Steps::transpose},
                                                    {"deinterleave", &Steps::deinterleave},
                                                    {"rotate_half", &Steps::rotate_half}};
    const Json& step = rule_.steps.at(count - 1);
    const auto known = kSteps.find(step.at(0).get<std::string>());
    if (known == kSteps.end()) {
      fail("transformers makes it by {}, which reshard cannot undo; save the model with save_pretrained",
           step.at(0).get<std::string>());
    }
    return (this->*known->second)(count - 1, step, shapes);
  }

 private:
  static std::size_t axis_of(const Json& value, const Shapes& shapes) {
    for (const Shape& shape : shapes) {
      if (as_integer(value) < 0 || std::ssize(shape) <= as_integer(value))
        fail("its shape {} has too few axes", to_string(shape));
    }
    return as_integer(value);
  }

  [[nodiscard]] Views hub_tensors(const Shapes& shapes) const {
    Views views;
    for (const Shape& shape : shapes) views.emplace_back(Tensor{name_of_(views.size(), 0), shape});
    return views;
  }

  /// ["stack"], or ["stack", n] if n other stacks of this size come before it in the hub's numbering.
  [[nodiscard]] Views stack(std::size_t /*before*/, const Json& step, const Shapes& shapes) const {
    Views stacks;
    for (const Shape& shape : shapes) {
      if (shape.size() != 3 || shape[0] == 0 || shape[0] > kMaxStacked) {
        fail("it has the shape {}, which is no stack of 1 to {} matrices", to_string(shape), kMaxStacked);
      }
      const std::int64_t first = step.size() > 1 ? as_integer(step.at(1)) * shape[0] : 0;
      Views experts;
      for (std::int64_t expert = first; expert < first + shape[0]; ++expert) {
        experts.emplace_back(Tensor{name_of_(stacks.size(), expert), {shape[1], shape[2]}});
      }
      stacks.push_back(View::stack(experts));
    }
    return stacks;
  }

  /// ["join", axis], of equal parts, or ["join", axis, for each part the config's keys whose product is its size].
  [[nodiscard]] Views join(std::size_t before, const Json& step, const Shapes& shapes) const {
    const std::size_t axis = axis_of(step.at(1), shapes);
    const std::int64_t total = shapes.front()[axis];
    Shapes parts(rule_.hub.size(), shapes.front());
    const Shape sizes = step.size() > 2 ? products(step.at(2)) : Shape(parts.size(), total / std::ssize(parts));
    if (std::reduce(sizes.begin(), sizes.end()) != total) {
      fail("it has the shape {}, but {} calls for parts of {} along axis {}", to_string(shapes.front()),
           config_.origin(), to_string(sizes), axis);
    }
    for (std::size_t part = 0; part < parts.size(); ++part) parts[part][axis] = sizes.at(part);
    return {View::concat(after(before, parts), axis)};
  }

  /// For each list of the config's keys, the product of their values.
  [[nodiscard]] Shape products(const Json& lists) const {
    const Config text = text_config_of(config_);
    Shape sizes;
    for (const Json& keys : lists) {
      Shape factors;
      for (const Json& key : keys) factors.push_back(text.size({key.get<std::string>().c_str()}));
      sizes.push_back(element_count(factors));
    }
    return sizes;
  }

  /// ["join_numbered", axis, the config's key for the number of parts].
  [[nodiscard]] Views join_numbered(std::size_t /*before*/, const Json& step, const Shapes& shapes) const {
    const std::size_t axis = axis_of(step.at(1), shapes);
    const std::int64_t count = text_config_of(config_).size({step.at(2).get<std::string>().c_str()});
    if (count > kMaxStacked)
      fail("{} cuts it into {} parts, and the limit is {}", config_.origin(), count, kMaxStacked);
    Views parts;
    for (std::int64_t part = 0; part < count; ++part) {
      Shape shape = shapes.front();
      shape[axis] = chunk({0, shape[axis]}, count, part).size();
      parts.emplace_back(Tensor{name_of_(0, part), shape});
    }
    return {View::concat(parts, axis)};
  }

  [[nodiscard]] Views split(std::size_t before, const Json& step, const Shapes& shapes) const {
    const std::size_t axis = axis_of(step.at(1), shapes);
    Shape sizes;
    for (const Shape& shape : shapes) sizes.push_back(shape[axis]);
    Shape joined = shapes.front();
    joined[axis] = std::reduce(sizes.begin(), sizes.end());
    return after(before, {joined}).front().split(axis, sizes);
  }

  [[nodiscard]] Views transpose(std::size_t before, const Json& step, const Shapes& shapes) const {
    const std::size_t axis = axis_of(step.at(1), shapes);
    const std::size_t other = axis_of(step.at(2), shapes);
    Shape swapped = shapes.front();
    std::swap(swapped[axis], swapped[other]);
    return {after(before, {swapped}).front().transpose(axis, other)};
  }

  /// ["deinterleave", axis]: the even indices, and then the odd ones.
  [[nodiscard]] Views deinterleave(std::size_t before, const Json& step, const Shapes& shapes) const {
    return {evens_then_odds(after(before, shapes).front(), axis_of(step.at(1), shapes), 1)};
  }

  /// ["rotate_half", the section of the config or "", which tensors]: the same for the rows of each head.
  [[nodiscard]] Views rotate_half(std::size_t before, const Json& step, const Shapes& shapes) const {
    const Json& all = config_.json();
    const Config section(dump_json(all.value(step.at(1).get<std::string>(), all)), config_.origin());
    const std::int64_t heads = section.size({"num_attention_heads", "vt_num_attention_heads", "heads"});
    Views views = after(before, shapes);
    for (const std::int64_t which : as_integers(step.at(2)))
      views.at(which) = evens_then_odds(views.at(which), 0, heads);
    return views;
  }

  static View evens_then_odds(const View& view, std::size_t axis, std::int64_t groups) {
    return View::concat({view.every(axis, 2, 0), view.every(axis, 2, 1)}, axis, groups);
  }

  const Rule& rule_;
  const Config& config_;
  const NameOf& name_of_;
};

}  // namespace

View ViewMaker::view_of_held(const Rule& rule, const std::vector<Shape>& shapes, std::size_t which,
                             const NameOf& name_of) {
  if (const auto made = made_.find({&rule, which, shapes}); made != made_.end()) {
    std::vector<std::string> names;
    names.reserve(made->second.members.size());
    for (const auto& [pattern, number] : made->second.members) names.push_back(name_of(pattern, number));
    return made->second.view.renamed(std::move(names));
  }

  std::map<std::string, Member> by_name;
  const NameOf noting = [&](std::size_t pattern, std::int64_t number) {
    return by_name.try_emplace(name_of(pattern, number), pattern, number).first->first;
  };
  View view = reading_json([&] { return Steps(rule, config_, noting).after(rule.steps.size(), shapes).at(which); });
  if (view.shape() != shapes[which]) {
    fail("its shape is {}, but the tensors that the hub joins it with call for {}", to_string(shapes[which]),
         to_string(view.shape()));
  }
  Made& made = made_.try_emplace({&rule, which, shapes}, Made{view, {}}).first->second;
  for (const Tensor& tensor : view.tensors()) made.members.push_back(by_name.at(tensor.name));
  return view;
}

View view_of_expert(const Rule& rule, const Shape& shape, std::size_t which, std::string_view expert,
                    const Config& config, std::string stack_name) {
  const std::int64_t experts = text_config_of(config).size({"num_experts", "num_local_experts", "n_routed_experts"});
  const std::int64_t number = parse_number<std::int64_t>(expert).value_or(experts);
  if (shape.size() != 2 || number >= experts) {
    fail("it is not a matrix of one of the {} experts that {} describes", experts, config.origin());
  }
  const auto parts = std::ssize(rule.hub);
  return View(Tensor{std::move(stack_name), {experts, parts * shape[0], shape[1]}})
      .select(0, number)
      .narrow(0, chunk({0, parts * shape[0]}, parts, static_cast<std::int64_t>(which)));
}

}  // namespace reshard::hub
