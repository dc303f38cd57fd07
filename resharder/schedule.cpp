#include "resharder/schedule.h"

#include <algorithm>
#include <array>
#include <utility>

#include "interface/geometry.h"
#include "interface/hasher.h"
#include "resharder/copy_table.h"
#include "resharder/trips.h"

namespace reshard {
namespace {

// Long enough to hide the cost of a launch, and short enough that a waiting bucket is soon served.
constexpr std::int64_t kLocalTaskBytes = std::int64_t{1} << 20;

/// A row's tail, whole rows, and a row's head. Any may be empty.
std::array<Interval, 3> split_at_rows(Interval range, std::int64_t width) {
  const std::int64_t first = std::min(round_up(range.begin, width), range.end);
  const std::int64_t last = std::max(range.end / width * width, first);
  return {{{range.begin, first}, {first, last}, {last, range.end}}};
}

/// Deals the routes that touch one process into tasks and buckets, a step at a time.
class Scheduler {
 public:
  Scheduler(const Planner& planner, int process, std::int64_t bucket_bytes, Schedule& schedule)
      : planner_(planner), process_(process), capacity_(bucket_bytes / kAlignment * kAlignment), schedule_(schedule) {}

  void add_step(int step) {
    step_ = step;
    for (const int row : schedule_.steps[step]) add_buffer(row);
    close_local();
    for (Bucket* bucket : std::exchange(open_, {})) close(*bucket);
  }

 private:
  static constexpr int kNoStep = -1;

  /// A trip, with what is the same for every tensor that makes it. A large model has millions of those.
  struct Repeat : Trip {
    Bucket* bucket = nullptr;  // The one that is being filled for its path.
    Strides packed = {};       // Of its box, in a bucket.
  };

  void add_buffer(int index) {
    const BufferRow& row = planner_.target().tables().buffers[index];
    for (int member = 0; member < std::ssize(row.tensors); ++member) {
      const int tensor = planner_.source_tensor(row.tensors[member]);
      if (tensor == kNotCovered) continue;
      const std::span<const int> source_rows = planner_.source().rows_of(tensor);
      for (const Repeat& trip : trips_of(row, member)) add_trip(trip, source_rows[trip.route.source.use], index);
    }
    add_padding(index, row.label.dtype);
  }

  const std::vector<Repeat>& trips_of(const BufferRow& row, int member) {
    // A bucket may be packed before there is room for its group, so a rider can only write in place.
    const bool in_place = step_ == 0;
    const auto [entry, is_new] = trips_.try_emplace({planner_.pattern(row, member), in_place});
    std::vector<Repeat>& repeats = entry->second;
    if (!is_new) return repeats;

    std::vector<Route> routes = planner_.routes(row, member, process_);
    for (Route& route : routes) {
      std::erase_if(route.target_ranks, [&](int rank) { return planner_.hosting().target_process[rank] != process_; });
    }
    for (Trip& trip : in_place ? shared_trips(std::move(routes), process_) : separate_trips(std::move(routes))) {
      Bucket& bucket = filling_.try_emplace(trip.route.path, Bucket{{kNoStep, {}}, trip.route.path}).first->second;
      Strides packed = row_major(shape_of(trip.route.box));
      repeats.push_back({std::move(trip), &bucket, std::move(packed)});
    }
    return repeats;
  }

  void add_padding(int row, DType dtype) {
    static constexpr std::int64_t kStill = 0;
    static constexpr std::int64_t kOnward = 1;
    for (const auto& [rank, local] : schedule_.targets.ranks()) {
      const std::optional<std::size_t> held = LocalRanks::find(local, row);
      if (!held) continue;
      for (const Interval& range : local.holdings[*held].share->padding) {
        add_local({range}, {Copy::kZeros, dtype, 0, {&kStill, 1}},
                  {schedule_.targets.number(rank, row), dtype, range.begin * size_of(dtype), {&kOnward, 1}});
      }
    }
  }

  static View view(std::int32_t number, DType dtype, const Part& part, const Box& box) {
    return {number, dtype, (part.offset + offset_within(part.box, part.strides, box)) * size_of(dtype), part.strides};
  }

  [[nodiscard]] View source_of(const Route& route, int row) const {
    return view(schedule_.sources.number(route.source.rank, row), planner_.source().tables().buffers[row].label.dtype,
                *route.source.part, route.box);
  }

  [[nodiscard]] View target_of(const Route& route, int rank, int row) const {
    return view(schedule_.targets.number(rank, row), planner_.target().tables().buffers[row].label.dtype, *route.target,
                route.box);
  }

  void add_trip(const Repeat& trip, int source_row, int row) {
    const Route& route = trip.route;
    const DType dtype = planner_.target().tables().buffers[row].label.dtype;
    if (route.path.sender != process_) {
      return add_to_buckets(trip, dtype, [&](std::vector<Copy>& table, Interval range, const View& bucket) {
        for (const int rank : route.target_ranks)
          append_copies(table, route.box, range, bucket, target_of(route, rank, row));
      });
    }

    const View source = source_of(route, source_row);
    for (const int rank : route.target_ranks) add_local(route.box, source, target_of(route, rank, row));
    if (route.path.readers.empty()) return;
    add_to_buckets(trip, dtype, [&](std::vector<Copy>& table, Interval range, const View& bucket) {
      if (!trip.rider) return append_copies(table, route.box, range, source, bucket);
      // A device can pair two copies of the same rows if the left one comes just before the right one.
      const Route& rider = *trip.rider;
      const bool sent_is_left = route.box[1].begin < rider.box[1].begin;
      for (const Interval part : split_at_rows(range, route.box[1].size())) {
        if (part.size() == 0) continue;
        if (sent_is_left) append_copies(table, route.box, part, source, bucket);
        for (const int rank : rider.target_ranks) {
          append_copies(table, rider.box, part, source_of(rider, source_row), target_of(rider, rank, row));
        }
        if (!sent_is_left) append_copies(table, route.box, part, source, bucket);
      }
    });
  }

  /// A box travels row-major, in the target's type, and runs on into the next bucket when one is full.
  template <class Append>
  void add_to_buckets(const Repeat& trip, DType dtype, Append append) {
    Bucket& bucket = *trip.bucket;
    if (std::exchange(bucket.task.step, step_) != step_) {
      bucket.round = 0;
      open_.push_back(&bucket);
    }
    const std::int64_t size = size_of(dtype);
    for (std::int64_t done = 0, total = element_count(trip.route.box); done < total;) {
      const Interval range{done, std::min(total, done + (capacity_ - bucket.bytes) / size)};
      append(bucket.task.copies, range, View{Copy::kBucket, dtype, bucket.bytes - done * size, trip.packed});
      bucket.bytes = round_up(bucket.bytes + range.size() * size, kAlignment);
      if (bucket.bytes == capacity_) close(bucket);
      done = range.end;
    }
  }

  void close(Bucket& bucket) {
    if (bucket.bytes == 0) return;
    bucket.id = Hasher().add(step_, bucket.round, bucket.path.sender, bucket.path.readers).digest();
    // A copy has no spare capacity, which adds up over a large model.
    (bucket.path.sender == process_ ? schedule_.outgoing : schedule_.incoming).push_back(bucket);
    bucket.task.copies.clear();
    bucket.bytes = 0;
    ++bucket.round;
  }

  void add_local(const Box& box, const View& from, const View& to) {
    const std::int64_t size = size_of(to.dtype);
    for (std::int64_t done = 0, total = element_count(box); done < total;) {
      const Interval range{done, std::min(total, done + kLocalTaskBytes / size)};
      append_copies(local_, box, range, from, to);
      local_bytes_ += range.size() * size;
      if (local_bytes_ >= kLocalTaskBytes) close_local();
      done = range.end;
    }
  }

  void close_local() {
    if (!local_.empty()) schedule_.local.push_back({step_, local_});
    local_.clear();
    local_bytes_ = 0;
  }

  const Planner& planner_;
  int process_;
  std::int64_t capacity_;
  Schedule& schedule_;

  int step_ = 0;
  std::map<std::pair<Planner::Pattern, bool>, std::vector<Repeat>> trips_;
  std::map<Path, Bucket> filling_;
  std::vector<Bucket*> open_;  // Those of them that this step has used.
  std::vector<Copy> local_;
  std::int64_t local_bytes_ = 0;
};

/// In each round, every sender starts with its next neighbour, so that no reader is everyone's first.
void put_in_global_order(std::vector<Bucket>& buckets, int processes) {
  const auto key = [&](const Bucket& bucket) {
    const int distance = (bucket.path.readers.front() - bucket.path.sender + processes) % processes;
    return std::tuple<int, std::int64_t, int, const Path&>(bucket.task.step, bucket.round, distance, bucket.path);
  };
  std::ranges::sort(buckets, {}, key);
}

}  // namespace

LocalRanks::LocalRanks(const Layout& layout, std::span<const int> process_of_rank, int process,
                       std::int32_t first_number)
    : end_number_(first_number) {
  for (int rank = 0; rank < layout.ranks(); ++rank) {
    if (process_of_rank[rank] != process) continue;
    const Rank& added = ranks_[rank] = {end_number_, holdings(layout, rank)};
    end_number_ += static_cast<std::int32_t>(added.holdings.size());
  }
}

std::optional<std::size_t> LocalRanks::find(const Rank& rank, int row) {
  const auto found = std::ranges::lower_bound(rank.holdings, row, {}, &Holding::index);
  if (found == rank.holdings.end() || found->index != row) return std::nullopt;
  return found - rank.holdings.begin();
}

std::int32_t LocalRanks::number(int rank, int row) const {
  const Rank& local = ranks_.at(rank);
  return local.first_number + static_cast<std::int32_t>(find(local, row).value());
}

Schedule make_schedule(const Planner& planner, int process, const ScheduleSizes& sizes) {
  const Hosting& hosting = planner.hosting();
  Schedule schedule;
  schedule.sources = LocalRanks(planner.source().layout(), hosting.source_process, process, 0);
  schedule.targets =
      LocalRanks(planner.target().layout(), hosting.target_process, process, schedule.sources.end_number());
  schedule.steps = make_steps(planner, sizes.group_bytes);

  Scheduler scheduler(planner, process, sizes.bucket_bytes, schedule);
  for (int step = 0; step < std::ssize(schedule.steps); ++step) scheduler.add_step(step);
  put_in_global_order(schedule.outgoing, static_cast<int>(hosting.host.size()));
  put_in_global_order(schedule.incoming, static_cast<int>(hosting.host.size()));
  return schedule;
}

std::int64_t table_bytes(const Schedule& schedule) {
  std::size_t bytes = 0;
  for (const Task& task : schedule.local) bytes += sizeof(Task) + task.copies.size() * sizeof(Copy);
  for (const auto* buckets : {&schedule.outgoing, &schedule.incoming}) {
    for (const Bucket& bucket : *buckets) bytes += sizeof(Bucket) + bucket.task.copies.size() * sizeof(Copy);
  }
  return static_cast<std::int64_t>(bytes + schedule.targets.end_number() * (sizeof(Holding) + sizeof(Location)));
}

}  // namespace reshard
