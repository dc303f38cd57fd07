#include "page/page.h"

#include <map>
#include <set>

#include "names.h"

// The data that page.js draws. A model of 45,000 tensors on 1,000 ranks stays small because equal cuts are
// stored once, and the rest is columns of integers that mostly count up or repeat.

namespace reshard::cli {
namespace {

using Column = std::vector<std::int64_t>;

/// Triples of first value, step and count: 0 2 4 7 7 gives 0 2 3 and 7 0 2.
Column encode(const Column& values) {
  Column runs;
  for (std::size_t first = 0, end = 0; first < values.size(); first = end) {
    const std::int64_t step = first + 1 < values.size() ? values[first + 1] - values[first] : 0;
    for (end = first + 1; end < values.size() && values[end] - values[end - 1] == step;) ++end;
    runs.insert(runs.end(), {values[first], step, static_cast<std::int64_t>(end - first)});
  }
  return runs;
}

std::vector<Column> encode(std::vector<Column> columns) {
  for (Column& column : columns) column = encode(column);
  return columns;
}

/// The distinct ways in which one side holds a tensor.
class Forms {
 public:
  explicit Forms(const TensorIndex& tensor_index)
      : tensor_index_(tensor_index), types_(stored_types(tensor_index.layout())) {}

  [[nodiscard]] std::int64_t number_for(int tensor) {
    std::set<std::string> buffers;
    for (const int row : tensor_index_.rows_of(tensor))
      buffers.insert(name_pattern(tensor_index_.tables().buffers[row].label.name));
    const auto [known, is_new] = by_key_.try_emplace({tensor_index_.form_of(tensor), types_[tensor], buffers});
    if (is_new) {
      // The tensor index also tells forms apart by where they lie in their buffers, which the page does not show.
      Json form = describe(tensor, buffers);
      known->second = by_text_.try_emplace(form.dump(), forms_.size()).first->second;
      if (known->second == std::ssize(forms_)) forms_.push_back(std::move(form));
    }
    return known->second;
  }

  [[nodiscard]] const std::vector<Json>& all() const { return forms_; }

 private:
  [[nodiscard]] Json describe(int tensor, const std::set<std::string>& buffers) const {
    // Boxes refer to this shape, which has one axis more than the tensor's if that is interleaved.
    const Shape shape = tensor_index_.split_shape_of(tensor);
    const auto [split_axis, ways] = tensor_index_.tables().interleave_of(tensor);
    std::vector<Column> begins(shape.size());
    std::vector<Column> ends(shape.size());
    Column copies;
    Column ranks;
    for (const TensorIndex::Region& region : tensor_index_.regions_of(tensor)) {
      for (std::size_t axis = 0; axis < shape.size(); ++axis) {
        begins[axis].push_back(region.box[axis].begin);
        ends[axis].push_back(region.box[axis].end);
      }
      copies.push_back(std::ssize(region.replicas));
      for (const TensorIndex::Replica& replica : region.replicas) ranks.push_back(replica.rank);
    }
    return {{"buffers", buffers},
            {"dtype", to_string(types_[tensor])},
            {"shape", tensor_index_.tables().tensors[tensor].shape},
            {"interleave", {split_axis, ways}},
            {"begins", encode(begins)},
            {"ends", encode(ends)},
            {"copies", encode(copies)},
            {"ranks", encode(ranks)}};
  }

  const TensorIndex& tensor_index_;
  std::vector<DType> types_;
  std::map<std::tuple<int, DType, std::set<std::string>>, std::int64_t> by_key_;
  std::map<std::string, std::int64_t> by_text_;
  std::vector<Json> forms_;
};

/// Groups the tensors by the pattern of their names, and gives each its form on either side.
void add_tensors(const Planner& planner, Json& plan) {
  std::map<std::string, std::map<Column, int>> by_pattern;
  const std::vector<Tensor>& tensors = planner.target().layout().tensors();
  for (int tensor = 0; tensor < std::ssize(tensors); ++tensor) {
    by_pattern[name_pattern(tensors[tensor].name)].emplace(numbers_of(tensors[tensor].name), tensor);
  }

  Forms source(planner.source());
  Forms target(planner.target());
  for (const auto& [pattern, members] : by_pattern) {
    std::vector<Column> columns(members.begin()->first.size());
    Column source_forms;
    Column target_forms;
    for (const auto& [numbers, tensor] : members) {
      for (std::size_t place = 0; place < numbers.size(); ++place) columns[place].push_back(numbers[place]);
      source_forms.push_back(source.number_for(planner.source_tensor(tensor)));
      target_forms.push_back(target.number_for(tensor));
    }
    plan["groups"].push_back({{"pattern", pattern},
                              {"numbers", encode(columns)},
                              {"source", encode(source_forms)},
                              {"target", encode(target_forms)}});
  }
  plan["source"]["forms"] = source.all();
  plan["target"]["forms"] = target.all();
}

Json encode_flows(const Json& flows) {
  const auto column = [&](const char* key) {
    Column values;
    for (const Json& flow : flows) values.push_back(as_integer(flow.at(key)));
    return encode(values);
  };
  return {{"source", column("source_rank")}, {"target", column("target_rank")}, {"bytes", column("bytes")}};
}

/// JSON that cannot end its script element, whatever its strings hold.
std::string as_script_data(const Json& value) {
  std::string text;
  for (const char letter : value.dump(-1, ' ', true, Json::error_handler_t::replace)) {
    text += letter == '<' ? std::string_view("\\u003c") : std::string_view(&letter, 1);
  }
  return text;
}

}  // namespace

bool is_page(std::string_view start) {
  return start.starts_with("<!doctype html>") && start.find("<title>reshard plan</title>") != std::string_view::npos;
}

std::string make_page(const Planner& planner, Json plan) {
  plan["flows"] = encode_flows(plan["flows"]);
  for (const char* side : {"source", "target"}) {
    plan[side]["bytes_by_rank"] = encode(as_integers(plan[side]["bytes_by_rank"]));
  }
  add_tensors(planner, plan);

  constexpr std::string_view kSlot = "{{plan}}";
  std::string page(page_template());
  return page.replace(page.find(kSlot), kSlot.size(), as_script_data(plan));
}

}  // namespace reshard::cli
