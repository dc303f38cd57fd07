#include "resharder/plan/schedule.h"

#include <algorithm>
#include <array>
#include <set>
#include <unordered_map>
#include <utility>

#include "interface/layout/geometry.h"
#include "interface/support/hasher.h"
#include "resharder/plan/fused_routes.h"

namespace reshard {
namespace {

/// A row's tail, whole rows, and a row's head. Any may be empty.
std::array<Interval, 3> split_at_rows(Interval range, std::int64_t width) {
  const std::int64_t first = std::min(round_up(range.begin, width), range.end);
  const std::int64_t last = std::max(range.end / width * width, first);
  return {{{range.begin, first}, {first, last}, {last, range.end}}};
}

/// Makes an unpack into a pack of what it wrote. That has no partial digest, so the last reader answers to the first
/// sender.
void turn_into_pack(Task& task) {
  for (Copy& copy : task.copies) {
    std::swap(copy.from, copy.to);
    copy.place = {};
  }
}

void link_relays(Pass& pass, int process) {
  std::unordered_map<std::uint64_t, std::size_t> unpacked_with;
  for (std::size_t index = 0; index < pass.incoming.size(); ++index) {
    if (pass.incoming[index].full_path) unpacked_with[pass.incoming[index].id] = index + 1;
  }
  for (Bucket& bucket : pass.outgoing) {
    if (!bucket.full_path || bucket.full_path->sender == process) continue;
    bucket.unpacked_first = unpacked_with.at(bucket.id);
    pass.relays = true;
  }
}

/// Divides the routes that touch one process into tasks and buckets, a step at a time.
class Scheduler {
 public:
  Scheduler(const Planner& planner, int process, const ScheduleOptions& options, Schedule& schedule)
      : planner_(planner),
        process_(process),
        capacity_(options.bucket_bytes / kAlignment * kAlignment),
        options_(options),
        schedule_(schedule),
        local_(pass_.local, options.local_task_bytes) {
    if (schedule.digest_plan) digest_builder_.emplace(planner.target(), *schedule.digest_plan);
  }

  /// For either the frozen tensors, or the rest.
  void add_pass(bool frozen) {
    frozen_ = frozen;
    pass_.steps = frozen ? 1 : static_cast<int>(schedule_.steps.size());
    pass_.first_partial = schedule_.digest_plan ? schedule_.digest_plan->entries.size() : 0;
    pass_.is_exchange = options_.is_exchange;
    for (step_ = 0; step_ < pass_.steps; ++step_) {
      for (const int row : schedule_.steps[step_]) add_buffer(row);
      local_.close();
      for (Bucket* bucket : std::exchange(open_, {})) {
        close(*bucket);
        bucket->task.step = kNoStep;
      }
    }
    const auto processes = static_cast<int>(planner_.placement().host.size());
    for (std::vector<Bucket>* buckets : {&pass_.outgoing, &pass_.incoming}) {
      std::ranges::sort(*buckets, std::less(), [&](const Bucket& bucket) { return wave_of(bucket, processes); });
    }
    link_relays(pass_, process_);
    schedule_.passes.push_back(std::exchange(pass_, {}));
  }

 private:
  static constexpr int kNoStep = -1;

  /// A target rank in this process, and the digest entry of what a route writes there.
  struct LocalTarget {
    int rank = 0;
    int digest_entry = 0;
  };

  /// A route, with what is the same for every tensor that makes it. A large model has millions of those.
  struct Repeat : FusedRoute {
    Bucket* bucket = nullptr;  // The one that is being filled for its path.
    Strides packed = {};       // Of its box, in a bucket.
    std::vector<LocalTarget> local_targets = {};
    std::vector<LocalTarget> fused_targets = {};
    int sent_entry = 0;
  };

  /// All that is the same for the tensors of one pattern. Digest entries are numbered within it.
  struct RoutePattern {
    std::vector<Repeat> fused_routes;
    std::vector<DigestEntry> digest_entries;
    Strides in_tensor;
  };

  void add_buffer(int index) {
    const BufferRow& row = planner_.target().tables().buffers[index];
    for (int member = 0; member < std::ssize(row.tensors); ++member) {
      const int tensor = planner_.source_tensor(row.tensors[member]);
      if (tensor == kNotCovered || (schedule_.frozen && schedule_.frozen->contains(row, member)) != frozen_) continue;
      const RoutePattern& pattern = pattern_of(row, member);
      if (digest_builder_)
        first_ = {digest_builder_->open(pattern.digest_entries, index, row.tensors[member]), pattern.in_tensor};
      const std::span<const int> source_rows = planner_.source().rows_of(tensor);
      for (const Repeat& fused : pattern.fused_routes) add_route(fused, source_rows[fused.route.source.use], index);
    }
    if (!frozen_) add_padding(index, row.label.dtype);
  }

  const RoutePattern& pattern_of(const BufferRow& row, int member) {
    // A bucket may be packed before there is room for its group, so a fused copy can only write in place.
    const bool in_place = step_ == 0;
    const auto [entry, is_new] = patterns_.try_emplace({planner_.pattern(row, member), in_place});
    RoutePattern& pattern = entry->second;
    if (!is_new) return pattern;

    pattern.in_tensor = row_major(planner_.target().split_shape_of(row.tensors[member]));
    std::vector<Route> routes = planner_.routes(row, member, process_);
    for (FusedRoute& fused : fuse_routes(std::move(routes), in_place ? std::optional(process_) : std::nullopt)) {
      Repeat& repeat = pattern.fused_routes.emplace_back(Repeat{std::move(fused)});
      const Route& route = repeat.route;
      repeat.bucket = &filling_.try_emplace(route.path, Bucket{{kNoStep, {}}, route.path}).first->second;
      repeat.packed = row_major(shape_of(route.box));
      if (route.path.sender == process_ && !route.path.readers.empty()) {
        std::vector<int> elsewhere = route.target_ranks;
        std::erase_if(elsewhere, [&](int rank) { return is_here(rank); });
        repeat.sent_entry = enter(pattern, DigestEntry::Kind::sent, route, elsewhere);
      }
      repeat.local_targets = local_targets_of(pattern, route);
      if (repeat.fused_copy) repeat.fused_targets = local_targets_of(pattern, *repeat.fused_copy);
    }
    return pattern;
  }

  [[nodiscard]] bool is_here(int rank) const { return planner_.placement().target_process[rank] == process_; }

  int enter(RoutePattern& pattern, DigestEntry::Kind kind, const Route& route, const std::vector<int>& ranks) {
    return digest_builder_
               ? digest_builder_->enter(pattern.digest_entries, kind, *route.target, ranks, element_count(route.box))
               : 0;
  }

  std::vector<LocalTarget> local_targets_of(RoutePattern& pattern, const Route& route) {
    const DigestEntry::Kind kind =
        route.path.sender == process_ ? DigestEntry::Kind::kept : DigestEntry::Kind::received;
    std::vector<LocalTarget> local_targets;
    for (const int rank : route.target_ranks) {
      if (is_here(rank)) local_targets.push_back({rank, enter(pattern, kind, route, {rank})});
    }
    return local_targets;
  }

  /// For a digest entry of the tensor at hand.
  [[nodiscard]] DigestSlot entry_for(int digest_entry) const { return {first_.partial + digest_entry, first_.strides}; }

  void add_padding(int row, DType dtype) {
    for (const auto& [rank, local] : schedule_.targets.ranks()) {
      const std::optional<std::size_t> held = LocalRanks::find(local, row);
      if (!held) continue;
      for (const Interval& range : local.local_buffers[*held].shard->padding) {
        local_.add(step_, {range}, view_of(Copy::kZeros, dtype, range),
                   view_of(schedule_.targets.number(rank, row), dtype, range));
      }
    }
  }

  [[nodiscard]] MemoryView source_of(const Route& route, int row) const {
    return view_of(schedule_.sources.number(route.source.rank, row),
                   planner_.source().tables().buffers[row].label.dtype, *route.source.slice, route.box);
  }

  [[nodiscard]] MemoryView target_of(const Route& route, int rank, int row) const {
    return view_of(schedule_.targets.number(rank, row), planner_.target().tables().buffers[row].label.dtype,
                   *route.target, route.box);
  }

  void add_route(const Repeat& fused, int source_row, int row) {
    const Route& route = fused.route;
    const DType dtype = planner_.target().tables().buffers[row].label.dtype;
    if (route.path.sender != process_) {
      return add_to_buckets(fused, dtype, [&](std::vector<Copy>& table, Interval range, const MemoryView& bucket) {
        for (const auto [rank, digest_entry] : fused.local_targets) {
          append_copies(table, route.box, range, bucket, target_of(route, rank, row), entry_for(digest_entry));
        }
      });
    }

    const MemoryView source = source_of(route, source_row);
    for (const auto [rank, digest_entry] : fused.local_targets) {
      local_.add(step_, route.box, source, target_of(route, rank, row), entry_for(digest_entry));
    }
    if (route.path.readers.empty()) return;
    const DigestSlot sent = options_.delta ? DigestSlot() : entry_for(fused.sent_entry);
    add_to_buckets(fused, dtype, [&](std::vector<Copy>& table, Interval range, const MemoryView& bucket) {
      if (options_.delta)
        append_copies(fused.bucket->contents, route.box, range, bucket, bucket, entry_for(fused.sent_entry));
      if (!fused.fused_copy) return append_copies(table, route.box, range, source, bucket, sent);
      // A device can pair two copies of the same rows if the left one comes just before the right one.
      const Route& fused_copy = *fused.fused_copy;
      const bool sent_is_left = route.box[1].begin < fused_copy.box[1].begin;
      for (const Interval part : split_at_rows(range, route.box[1].size())) {
        if (part.size() == 0) continue;
        if (sent_is_left) append_copies(table, route.box, part, source, bucket, sent);
        for (const auto [rank, digest_entry] : fused.fused_targets) {
          append_copies(table, fused_copy.box, part, source_of(fused_copy, source_row),
                        target_of(fused_copy, rank, row), entry_for(digest_entry));
        }
        if (!sent_is_left) append_copies(table, route.box, part, source, bucket, sent);
      }
    });
  }

  /// A box travels row-major, in the target's type, and runs on into the next bucket when one is full.
  template <class Append>
  void add_to_buckets(const Repeat& fused, DType dtype, Append append) {
    Bucket& bucket = *fused.bucket;
    if (std::exchange(bucket.task.step, step_) != step_) {
      bucket.round = 0;
      open_.push_back(&bucket);
    }
    const std::int64_t size = size_of(dtype);
    for (std::int64_t done = 0, total = element_count(fused.route.box); done < total;) {
      const Interval range{done, std::min(total, done + (capacity_ - bucket.bytes) / size)};
      append(bucket.task.copies, range, MemoryView{Copy::kBucket, dtype, bucket.bytes - done * size, fused.packed});
      bucket.bytes = round_up(bucket.bytes + range.size() * size, kAlignment);
      if (bucket.bytes == capacity_) close(bucket);
      done = range.end;
    }
  }

  void close(Bucket& bucket) {
    if (bucket.bytes == 0) return;
    bucket.id = Hasher()
                    .add(schedule_.passes.size(), options_.is_exchange, step_, bucket.round, bucket.path.sender,
                         bucket.path.readers)
                    .digest();
    const std::vector<Path> hops = hops_of(bucket.path, planner_.placement().host, options_.relays);
    for (int hop = 0; hop < std::ssize(hops); ++hop) {
      const bool sends = hops[hop].sender == process_;
      if (!sends && !std::ranges::binary_search(hops[hop].readers, process_)) continue;
      // A copy has no spare capacity, which adds up over a large model.
      Bucket& leg = (sends ? pass_.outgoing : pass_.incoming).emplace_back(bucket);
      if (hops.size() > 1) leg.full_path = std::exchange(leg.path, hops[hop]);
      leg.round += hop;
      if (sends && hop > 0) turn_into_pack(leg.task);
    }
    bucket.task.copies.clear();
    bucket.contents.clear();
    bucket.bytes = 0;
    ++bucket.round;
  }

  const Planner& planner_;
  int process_;
  std::int64_t capacity_;
  const ScheduleOptions& options_;
  Schedule& schedule_;

  Pass pass_;
  int step_ = 0;
  bool frozen_ = false;
  std::map<std::pair<Planner::Pattern, bool>, RoutePattern> patterns_;
  std::map<Path, Bucket> filling_;
  std::vector<Bucket*> open_;  // Those of them that this step has used.
  TaskSplitter local_;
  std::optional<DigestPlanBuilder> digest_builder_;
  DigestSlot first_;  // Of the digest entries of the tensor at hand.
};

std::optional<FrozenTensors> find_frozen(const Planner& planner, std::span<const std::string> names) {
  if (names.empty()) return {};
  const std::set<std::string_view> named(names.begin(), names.end());
  const std::vector<Tensor>& tensors = planner.target().tables().tensors;
  FrozenTensors frozen{std::vector<bool>(planner.source().tables().tensors.size()), std::vector<bool>(tensors.size())};
  bool any = false;
  for (const BufferRow& row : planner.target().tables().buffers) {
    if (row.label.delivery != Delivery::shards) continue;
    for (const int tensor : row.tensors) {
      if (planner.source_tensor(tensor) == kNotCovered || !named.contains(tensors[tensor].name)) continue;
      frozen.in_source[planner.source_tensor(tensor)] = frozen.in_target[tensor] = any = true;
    }
  }
  return any ? std::optional(frozen) : std::nullopt;
}

}  // namespace

Schedule make_schedule(const Planner& planner, int process, const ScheduleOptions& options) {
  const RankPlacement& placement = planner.placement();
  Schedule schedule;
  schedule.sources = LocalRanks(planner.source().layout(), placement.source_process, process, 0);
  schedule.targets =
      LocalRanks(planner.target().layout(), placement.target_process, process, schedule.sources.end_number());
  schedule.steps = make_steps(planner, options.group_bytes);
  if (options.digest) schedule.digest_plan.emplace();
  const std::vector<Tensor>& tensors = planner.target().tables().tensors;
  for (int tensor = 0; tensor < std::ssize(tensors); ++tensor) {
    schedule.is_subset |= planner.source_tensor(tensor) == kNotCovered && element_count(tensors[tensor].shape) > 0;
  }

  schedule.frozen = find_frozen(planner, options.frozen);
  Scheduler scheduler(planner, process, options, schedule);
  if (schedule.frozen) scheduler.add_pass(true);
  scheduler.add_pass(false);
  return schedule;
}

std::int64_t table_bytes(const Schedule& schedule) {
  std::size_t bytes = 0;
  for (const Pass& pass : schedule.passes) {
    for (const Task& task : pass.local) bytes += sizeof(Task) + task.copies.size() * sizeof(Copy);
    for (const auto* buckets : {&pass.outgoing, &pass.incoming}) {
      for (const Bucket& bucket : *buckets) {
        bytes += sizeof(Bucket) + (bucket.task.copies.size() + bucket.contents.size()) * sizeof(Copy);
      }
    }
  }
  if (schedule.digest_plan)
    bytes += schedule.digest_plan->entries.size() * (sizeof(DigestEntry) + sizeof(PartialDigest) + sizeof(Digest));
  return static_cast<std::int64_t>(bytes + schedule.targets.end_number() * (sizeof(LocalBuffer) + sizeof(Location)));
}

}  // namespace reshard
