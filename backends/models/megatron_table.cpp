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
  struct Item {
    const language::Entry* entry;
    language::Scope::Pointer scope;
    bool is_bias;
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

  const Model& model;
  language::Scope::Pointer outermost;
  std::vector<std::string> names;
  std::vector<Item> items;
  std::unordered_map<std::string_view, std::size_t> places;

 private:
  void visit(const language::Entry& entry, const language::Scope& scope) override {
    if (!entry.megatron) return;
    const std::string name = scope.in_megatron(scope.text(entry.megatron));
    names.push_back(language::with_star(name, "weight"));
    items.push_back({&entry, scope.shared_from_this(), false});
    if (!scope.flag(entry.bias)) return;
    names.push_back(language::with_star(name, "bias"));
    items.push_back({&entry, scope.shared_from_this(), true});
  }

  language::Environment environment_;
};

MegatronTable::MegatronTable(const Model& model, bool hybrid) : contents_(std::make_shared<const Contents>(model, hybrid)) {}

std::span<const std::string> MegatronTable::names() const { return contents_->names; }

std::optional<std::size_t> MegatronTable::find(std::string_view name) const {
  const auto found = contents_->places.find(name);
  return found == contents_->places.end() ? std::nullopt : std::optional(found->second);
}

MegatronParameter MegatronTable::parameter(std::size_t place) const {
  const Contents::Item& item = contents_->items.at(place);
  const language::Entry& entry = *item.entry;
  const language::Scope::Pointer scope = item.scope->with(nullptr, item.is_bias ? "bias" : "weight");

  MegatronParameter parameter{{}, {}, DType::bf16, entry.tp, entry.padded, entry.or_whole};
  if (item.is_bias && entry.tp != 0U) parameter.tp_axis.reset();
  for (const language::Field& name : entry.segments) parameter.segment_names.push_back(scope->text(name));
  std::vector<const Weight*> weights;
  scope->get(entry.view ? *entry.view : *entry.hub, [&](const language::Value& value) {
    for (const language::Value& segment : value.is_list() ? std::span(value.list()) : std::span(&value, 1)) {
      const View& view = parameter.segments.emplace_back(scope->view_of(segment));
      const Shape& shape = view.shape();
      const Shape& first = parameter.segments.front().shape();
      if (parameter.tp_axis >= shape.size()) fail("'tp' is no axis of the shape {}", to_string(shape));
      if (parameter.segments.size() > 1 && (shape.empty() || shape.size() != first.size() ||
                                            !std::equal(shape.begin() + 1, shape.end(), first.begin() + 1))) {
        fail("the shape {} does not fit under {}", to_string(shape), to_string(first));
      }
      for (const Tensor& tensor : view.tensors()) weights.push_back(contents_->model.find(tensor.name));
    }
    const std::size_t count = parameter.segments.size();
    if (count == 0) fail("the list of views is empty");
    if (!entry.segments.empty() && entry.segments.size() != count) {
      fail("it has {} views, and {} names in 'segments'", count, entry.segments.size());
    }
  });
  // Padding alone has the type of the embedding.
  parameter.dtype = weights.empty() ? contents_->model.weights().front().dtype : common_dtype(weights);
  return parameter;
}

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
