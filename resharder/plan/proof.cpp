#include "resharder/plan/proof.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include <fmt/format.h>

#include "interface/layout/casts.h"
#include "interface/layout/geometry.h"
#include "interface/layout/interleave.h"
#include "interface/support/fail.h"
#include "interface/support/hasher.h"

namespace reshard {
namespace {

/// "a, b, c and 4 more"
std::string some_of(const std::vector<std::string_view>& names) {
  const std::size_t shown = std::min<std::size_t>(names.size(), 3);
  const std::string list = fmt::format("{}", fmt::join(names.data(), names.data() + shown, ", "));
  return shown == names.size() ? list : fmt::format("{} and {} more", list, names.size() - shown);
}

void prove_tiled(const Shard& shard, const std::string& name) {
  std::vector<Interval> runs = shard.padding;
  for (const Slice& slice : shard.slices) append_runs(slice, runs);
  const std::int64_t elements = element_count(shard.shape);
  runs.push_back({elements, elements});
  std::ranges::sort(runs);
  std::int64_t reached = 0;
  for (const Interval& run : runs) {
    if (run.begin < reached) {
      fail("element {} of {} on target rank {} would be written twice", run.begin, name, shard.ranks.front());
    }
    if (run.begin > reached) {
      fail("elements {}:{} of {} on target rank {} would not be written: they are in no piece, and are not padding",
           reached, run.begin, name, shard.ranks.front());
    }
    reached = run.end;
  }
}

void prove_buffers_tiled(const LayoutTables& target) {
  std::vector<bool> proved(target.shardings.size());
  for (const BufferRow& row : target.buffers) {
    if (proved[row.sharding]) continue;
    proved[row.sharding] = true;
    for (const Shard& shard : target.shardings[row.sharding].shards) prove_tiled(shard, row.label.name);
  }
}

enum class Side { source, target };

/// Checks that a tensor is covered, unless its form is among those that are `proved`.
void prove_covered(const TensorIndex& index, Side side, int number, std::unordered_set<int>& proved) {
  const Tensor& tensor = index.tables().tensors[number];
  if (!proved.insert(index.form_of(number)).second || element_count(tensor.shape) == 0) return;
  const std::span<const TensorIndex::Region> regions = index.regions_of(number);
  std::vector<Box> uncovered{whole(index.split_shape_of(number))};
  const auto text = [&](const Box& box) { return to_string(box, index.tables().interleave_of(number)); };
  for (const TensorIndex::Region& late : regions) {
    const bool overlaps = subtract(uncovered, late.box) != element_count(late.box);
    if (!overlaps || side == Side::target) continue;
    const auto early =
        std::ranges::find_if(regions, [&](const auto& other) { return intersect(other.box, late.box).has_value(); });
    fail("{} is doubly claimed: source rank {} holds {}, which overlaps rank {}'s {}", tensor.name,
         late.replicas.front().rank, text(late.box), early->replicas.front().rank, text(early->box));
  }
  if (uncovered.empty()) return;
  const std::string gap = text(*std::ranges::min_element(uncovered));
  if (side == Side::source) fail("part of {} is missing: no source rank holds {}", tensor.name, gap);
  fail("part of {} would be unused: no target rank holds {}", tensor.name, gap);
}

/// Pairs the tensors by name.
std::vector<int> match(const LayoutTables& source, const LayoutTables& target, const Subset& subset) {
  std::unordered_set<std::string_view> declared;
  if (subset) declared.insert(subset->begin(), subset->end());
  const auto covered = [&](const Tensor& tensor) { return !subset || declared.contains(tensor.name); };

  std::unordered_map<std::string_view, int> unclaimed;
  for (int number = 0; number < std::ssize(source.tensors); ++number) {
    if (covered(source.tensors[number])) unclaimed.emplace(source.tensors[number].name, number);
  }
  std::vector<std::string_view> missing;
  for (std::size_t index = 0; subset && index < subset->size(); ++index) {
    if (!unclaimed.contains((*subset)[index])) missing.emplace_back((*subset)[index]);
  }

  // A tensor without elements needs no match: one framework keeps an empty module that another leaves out.
  std::vector<int> numbers;
  for (const Tensor& tensor : target.tensors) {
    const auto found = unclaimed.extract(tensor.name);
    numbers.push_back(found ? found.mapped() : kNotCovered);
    if (!found && !subset && element_count(tensor.shape) > 0) missing.emplace_back(tensor.name);
    if (found && source.tensors[found.mapped()].shape != tensor.shape) {
      fail("{} has shape {} in the source, but {} in the target", tensor.name,
           to_string(source.tensors[found.mapped()].shape), to_string(tensor.shape));
    }
  }
  std::vector<std::string_view> unused;
  for (const Tensor& tensor : source.tensors) {
    if (unclaimed.contains(tensor.name) && element_count(tensor.shape) > 0) unused.emplace_back(tensor.name);
  }

  std::vector<std::string> faults;
  if (!missing.empty()) faults.push_back("missing from the source: " + some_of(missing));
  if (!unused.empty()) faults.push_back("unused, as the target has no place for it: " + some_of(unused));
  if (!faults.empty()) fail("{}", fmt::join(faults, "; "));
  return numbers;
}

void prove_deliverable(const TensorIndex& source, const BufferRow& row, const std::vector<int>& numbers) {
  const auto left_out = std::ranges::count(row.tensors, kNotCovered, [&](int tensor) { return numbers[tensor]; });
  if (row.label.delivery == Delivery::tensors && left_out != 0 && left_out != std::ssize(row.tensors)) {
    fail("{} is delivered whole, but the update covers only some of its tensors", row.label.name);
  }
  for (const int tensor : row.tensors) {
    if (numbers[tensor] == kNotCovered) continue;
    for (const int source_row : source.rows_of(numbers[tensor])) {
      const DType from = source.tables().buffers[source_row].label.dtype;
      if (can_deliver(from, row.label.dtype)) continue;
      fail("{} is {} in the source and {} in the target; only F32, BF16 and F16 are cast",
           source.tables().tensors[numbers[tensor]].name, to_string(from), to_string(row.label.dtype));
    }
  }
}

}  // namespace

std::string describe(const Subset& subset) {
  if (!subset) return "all tensors";
  std::vector<std::string> names = *subset;
  std::ranges::sort(names);
  Hasher hasher;
  for (const std::string& name : names) hasher.add(name);
  return fmt::format("only {} tensors, digest {:016x}", names.size(), hasher.digest());
}

std::vector<int> prove(const TensorIndex& source, const TensorIndex& target, const Subset& subset) {
  std::vector<int> numbers = match(source.tables(), target.tables(), subset);
  prove_buffers_tiled(target.tables());
  std::unordered_set<int> source_forms;
  std::unordered_set<int> target_forms;
  for (int tensor = 0; tensor < std::ssize(numbers); ++tensor) {
    if (numbers[tensor] == kNotCovered) continue;
    const std::string& name = target.tables().tensors[tensor].name;
    if (target.tables().has_addend(tensor)) {
      fail("the target holds {} less a constant, which only a source may, since taking it off would lose precision",
           name);
    }
    if (source.tables().has_addend(numbers[tensor]))
      fail("{} has an addend, which an adapter or a scale may not", name);
    prove_covered(source, Side::source, numbers[tensor], source_forms);
    prove_covered(target, Side::target, tensor, target_forms);
  }
  for (const BufferRow& row : target.tables().buffers) prove_deliverable(source, row, numbers);
  return numbers;
}

void prove_complete(const TensorIndex& source) {
  std::unordered_set<int> forms;
  for (int tensor = 0; tensor < std::ssize(source.tables().tensors); ++tensor)
    prove_covered(source, Side::source, tensor, forms);
}

}  // namespace reshard
