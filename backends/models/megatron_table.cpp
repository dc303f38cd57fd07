#include "backends/models/megatron_table.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "backends/models/expansion.h"
#include "backends/models/language/walk.h"
#include "interface/layout/geometry.h"
#include "interface/support/fail.h"

namespace reshard {

/// Lists the entries that have a name in Megatron, each with the scope to work it out in.
class MegatronTable::Contents : language::Walk {
 public:
  /// A parameter of the first expert, whose tensors' names all start with that expert's prefix.
  struct Original {
    MegatronParameter parameter;
    std::size_t prefix_length;
  };

  struct Item {
    const language::Entry* entry;
    language::Scope::Pointer scope;
    bool is_bias;
    std::shared_ptr<const Original> original = {};  ///< If it is a copy.
  };

  Contents(const Model& of, bool hybrid) : model(of), environment_(of.expansion().environment()) {
    environment_.facts["hybrid"] = language::Value(hybrid);
    environment_.tensor = [this](const std::string& name) {
      const Weight* weight = model.find(name);
      return weight == nullptr ? nullptr : &weight->tensor;
    };
    outermost = language::Scope::of(environment_, *model.family().definition);
    walk_block("model", *outermost);
    places.reserve(names.size());
    for (const std::string& name : names) {
      if (places.emplace(name, places.size()).second) continue;
      fail("family '{}' has Megatron's {} twice; give each its own name", model.family().model_type, name);
    }
  }

  [[nodiscard]] MegatronParameter parameter(std::size_t place) const {
    const Item& item = items.at(place);
    MegatronParameter parameter = item.original ? rename(item) : work_out(place);
    std::vector<const Weight*> weights;
    for (const View& segment : parameter.segments) {
      for (const Tensor& tensor : segment.tensors()) {
        const Weight* weight = weights.emplace_back(model.find(tensor.name));
        if (weight != nullptr && weight->tensor.shape == tensor.shape) continue;
        fail("{}: the model has no {} of shape {}; all experts must be alike", item.entry->place, tensor.name,
             to_string(tensor.shape));
      }
    }
    // Padding alone has the type of the embedding.
    parameter.dtype = weights.empty() ? model.weights().front().dtype : common_dtype(weights);
    return parameter;
  }

  const Model& model;
  language::Scope::Pointer outermost;
  std::vector<std::string> names;
  std::vector<Item> items;
  std::unordered_map<std::string_view, std::size_t> places;

 private:
  void visit(const language::Entry& entry, const language::Scope& scope) override {
    if (!entry.megatron) return;
    const std::string name = scope.in_megatron(scope.text(entry.megatron));
    add(language::with_star(name, "weight"), {&entry, scope.shared_from_this(), false});
    language::require_plain(names.back(), entry.megatron->place);
    if (scope.flag(entry.bias)) add(language::with_star(name, "bias"), {&entry, scope.shared_from_this(), true});
  }

  /// Unless the first expert's views depend on its number, the others' are the same with other names.
  void repeat(const language::Entry& group, const language::Scope& outside, std::int64_t count) override {
    if (group.counter != "expert" || count < 2) return Walk::repeat(group, outside, count);
    const std::size_t begin = names.size();
    const language::Scope::Pointer first = outside.enter(group, 0);
    walk_inside(group, *first);
    std::vector<std::shared_ptr<const Original>> originals;
    for (std::size_t place = begin; place < names.size(); ++place) {
      originals.push_back(std::make_shared<const Original>(Original{parameter(place), first->on_hub("").size()}));
    }
    const std::size_t cut = first->in_megatron("").size();
    for (std::int64_t round = 1; round < count; ++round) {
      const language::Scope::Pointer scope = outside.enter(group, round);
      if (first->is_special()) {
        walk_inside(group, *scope);
        continue;
      }
      take_step(group, outside);
      for (std::size_t place = begin; place < begin + originals.size(); ++place) {
        add(scope->in_megatron(std::string_view(names[place]).substr(cut)),
            {items[place].entry, scope, false, originals[place - begin]});
      }
    }
  }

  void add(std::string name, Item item) {
    if (std::ssize(names) == language::kMaxEntries) {
      fail("{}: Megatron's parameters exceed the limit of {}; check the counts", item.entry->place,
           language::kMaxEntries);
    }
    names.push_back(std::move(name));
    items.push_back(std::move(item));
  }

  [[nodiscard]] MegatronParameter work_out(std::size_t place) const {
    const Item& item = items[place];
    const language::Entry& entry = *item.entry;
    const language::Scope::Pointer scope = item.scope->with(nullptr, item.is_bias ? "bias" : "weight");

    MegatronParameter parameter{{}, {}, DType::bf16, entry.tp, entry.padded, entry.or_whole, place};
    if (item.is_bias && entry.tp != 0U) parameter.tp_axis.reset();
    for (const language::Field& name : entry.segments) parameter.segment_names.push_back(scope->text(name));
    scope->get(entry.view ? *entry.view : *entry.hub, [&](const language::Value& value) {
      for (const language::Value& segment : value.is_list() ? std::span(value.list()) : std::span(&value, 1)) {
        const View& view = parameter.segments.emplace_back(scope->view_of(segment));
        const Shape& shape = view.shape();
        const Shape& first = parameter.segments.front().shape();
        if (parameter.tp_axis >= shape.size()) fail("'tp' must be an axis of the shape {}", to_string(shape));
        if (parameter.segments.size() > 1 && (shape.empty() || shape.size() != first.size() ||
                                              !std::equal(shape.begin() + 1, shape.end(), first.begin() + 1))) {
          fail("the shape {} does not fit under {}; only the rows of a list's views may differ", to_string(shape),
               to_string(first));
        }
      }
      const std::size_t count = parameter.segments.size();
      if (count == 0) fail("the list must have a view");
      if (!entry.segments.empty() && entry.segments.size() != count) {
        fail("it has {} views, and {} names in 'segments'", count, entry.segments.size());
      }
    });
    return parameter;
  }

  [[nodiscard]] MegatronParameter rename(const Item& item) const {
    MegatronParameter parameter = item.original->parameter;
    for (View& segment : parameter.segments) {
      std::vector<std::string> renamed;
      for (const Tensor& tensor : segment.tensors()) {
        renamed.push_back(item.scope->on_hub(std::string_view(tensor.name).substr(item.original->prefix_length)));
      }
      segment = segment.renamed(std::move(renamed));
    }
    return parameter;
  }

  language::Environment environment_;
};

MegatronTable::MegatronTable(const Model& model, bool hybrid)
    : contents_(std::make_shared<const Contents>(model, hybrid)) {}

std::span<const std::string> MegatronTable::names() const { return contents_->names; }

std::optional<std::size_t> MegatronTable::find(std::string_view name) const {
  const auto found = contents_->places.find(name);
  return found == contents_->places.end() ? std::nullopt : std::optional(found->second);
}

MegatronParameter MegatronTable::parameter(std::size_t place) const { return contents_->parameter(place); }

std::map<std::string, std::optional<std::int64_t>> MegatronTable::settings() const {
  std::map<std::string, std::optional<std::int64_t>> values;
  for (const auto& [name, field] : contents_->model.family().definition->settings) {
    values[name] = contents_->outermost->get(*field, [](const language::Value& value) {
      return value.is_null() ? std::nullopt : std::optional(value.number());
    });
  }
  return values;
}

}  // namespace reshard
