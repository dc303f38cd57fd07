#include "backends/trainers/megatron/parameters.h"

#include <algorithm>
#include <utility>

#include "interface/support/fail.h"

namespace reshard::megatron {
namespace {

std::string_view step_at(std::string_view name, std::size_t position) {
  return name.substr(position, name.find('.', position) - position);
}

}  // namespace

Parameters::Parameters(Model model, bool hybrid) : model_(std::move(model)), table_(model_, hybrid) {
  for (const std::string_view name : table_.names()) {
    if (name.starts_with(kLanguageModel)) prefix_ = kLanguageModel;
    for (std::size_t start = name.find('.') + 1; start > 0; start = name.find('.', start) + 1) {
      const std::optional<int> number = number_at(name, start);
      if (!number) continue;
      std::vector<int>& numbers = lists_[name.substr(0, start)][step_at(name, name.find('.', start) + 1)];
      const auto place = std::ranges::lower_bound(numbers, *number);
      if (place == numbers.end() || *place != *number) numbers.insert(place, *number);
    }
  }
}

std::int64_t Parameters::layers() const {
  const auto found = lists_.find(prefix_ + std::string(kLayers));
  if (found == lists_.end()) fail("the family {} gives Megatron nothing under {}", model_.family().model_type, kLayers);
  int last = 0;
  for (const auto& [module, numbers] : found->second) last = std::max(last, numbers.back());
  return std::int64_t{last} + 1;
}

std::string Parameters::name_of(const Key& key) const { return key.in_language_model ? prefix_ + key.name : key.name; }

std::optional<Parameters::Stack> Parameters::first_stack(std::string_view name) const {
  if (table_.find(name)) return std::nullopt;
  for (std::size_t start = name.find('.') + 1; start > 0; start = name.find('.', start) + 1) {
    const auto found = lists_.find(name.substr(0, start));
    if (found == lists_.end() || number_at(name, start)) continue;
    const auto module = found->second.find(step_at(name, start));
    if (module != found->second.end()) return Stack{start, module->second};
  }
  return std::nullopt;
}

std::optional<Parameters::Entry> Parameters::find(const std::string& name) const {
  std::optional<std::size_t> place = table_.find(name);
  if (!place) place = table_.find(local_spec_name(name));
  return place ? std::optional(Entry{*place, table_.parameter(*place)}) : std::nullopt;
}

std::optional<Parameters::Entry> Parameters::find_segment(const std::string& name) const {
  // `singleton_local_shards` saves gate and up under keys of their own.
  const bool is_half = name.ends_with("_w") || name.ends_with("_v");
  const std::size_t end = name.rfind(is_half ? '_' : '.');
  std::optional<Entry> entry = find(name.substr(0, end));
  if (!entry) return std::nullopt;
  MegatronParameter& parameter = entry->parameter;
  std::vector<std::string> names = std::exchange(parameter.segment_names, {});
  if (is_half && names.empty() && parameter.segments.size() == 2) names = {"w", "v"};
  const auto segment = std::ranges::find(names, name.substr(end + 1));
  if (segment == names.end()) return std::nullopt;
  parameter.segments = {parameter.segments[segment - names.begin()]};
  return entry;
}

Parameters::Entry Parameters::at(const std::string& name) const {
  if (std::optional<Entry> entry = find(name)) return std::move(*entry);
  if (std::optional<Entry> entry = find_segment(name)) return std::move(*entry);
  if (Key::parse(name).mtp_layer() && !model_.family().has_mtp()) {
    fail(
        "a {} model has no multi-token prediction layers on the hub; of a checkpoint, leave them out with --exclude "
        "'{}mtp.*'",
        model_.family().model_type, prefix_);
  }
  fail("the {} model that the config describes has no such tensor", model_.family().model_type);
}

std::vector<std::string> Parameters::copies_of(const Key& key) const {
  // A tied head gives no copies of its own: the embedding does.
  if (!key.is_embedding() && (!key.is_head() || model_.dimensions().tied_head)) return {};
  std::vector<std::string> names;
  const auto [first, last] = model_.copies().equal_range(at(name_of(key)).parameter.segments[0].tensors()[0].name);
  for (auto copy = first; copy != last; ++copy) names.push_back(copy->second);
  return names;
}

bool is_hybrid(const std::vector<Key>& keys, const Settings& settings) {
  // The two kinds of model name their last norm differently. Their layers differ too, so a wrong flag is refused.
  for (const Key& key : keys) {
    if (key.name.starts_with("decoder.final_") && key.name.ends_with("norm.weight")) return key.name == kHybridNorm;
  }
  return settings.find("is_hybrid_model") == 1;
}

std::int64_t count_mtp_layers(const std::vector<Key>& keys) {
  std::int64_t count = 0;
  for (const Key& key : keys) count = std::max(count, std::int64_t{key.mtp_layer().value_or(-1)} + 1);
  return count;
}

View whole_view(const MegatronParameter& parameter, std::int64_t rows) {
  const View view = parameter.segments.size() == 1 ? parameter.segments.front() : View::concat(parameter.segments, 0);
  return parameter.padded && rows > view.shape()[0] ? view.pad(0, rows) : view;
}

bool splits_into(const MegatronParameter& parameter, std::int64_t parts) {
  return !parameter.tp_axis || parameter.padded || std::ranges::all_of(parameter.segments, [&](const View& segment) {
    return segment.shape()[*parameter.tp_axis] % parts == 0;
  });
}

View shard_view(const MegatronParameter& parameter, const View& whole, std::int64_t parts, std::int64_t index) {
  if (!parameter.tp_axis || parts == 1) return whole;
  Shape rows;
  if (*parameter.tp_axis == 0 && parameter.segments.size() > 1) {
    for (const View& segment : parameter.segments) rows.push_back(segment.shape()[0]);
  }
  return whole.shard(*parameter.tp_axis, parts, index, rows);
}

}  // namespace reshard::megatron
