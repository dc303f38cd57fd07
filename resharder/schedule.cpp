#include "resharder/schedule.h"

#include <algorithm>
#include <array>
#include <limits>
#include <set>
#include <unordered_map>
#include <utility>

#include "interface/geometry.h"
#include "interface/hasher.h"
#include "resharder/trips.h"

namespace reshard {
namespace {

/// A row's tail, whole rows, and a row's head. Any may be empty.
std::array<Interval, 3> split_at_rows(Interval range, std::int64_t width) {
  const std::int64_t first = std::min(round_up(range.begin, width), range.end);
  const std::int64_t last = std::max(range.end / width * width, first);
  return {{{range.begin, first}, {first, last}, {last, range.end}}};
}

/// Makes an unpack into a pack of what it wrote. That has no tally, so the last reader answers to the first sender.
void turn_round(Task& task) {
  for (Copy& copy : task.copies) {
    std::swap(copy.from, copy.to);
    copy.place = {};
  }
}

/// Deals the routes that touch one process into tasks and buckets, a step at a time.
class Scheduler {
 public:
  Scheduler(const Planner& planner, int process, const ScheduleOptions& options, Schedule& schedule)
      : planner_(planner),
        process_(process),
        capacity_(options.bucket_bytes / kAlignment * kAlignment),
        relays_(options.relays),
        delta_(options.delta),
        schedule_(schedule),
        local_(schedule.local, options.local_task_bytes) {
    if (schedule.books) bookkeeper_.emplace(planner.target(), *schedule.books);
  }

  /// Either its frozen tensors, or the rest.
  void add_step(int step, bool frozen) {
    step_ = step;
    frozen_ = frozen;
    for (const int row : schedule_.steps[step]) add_buffer(row);
    local_.close();
    for (Bucket* bucket : std::exchange(open_, {})) {
      close(*bucket);
      bucket->task.step = kNoStep;
    }
  }

 private:
  static constexpr int kNoStep = -1;

  /// A target rank in this process, and the account of what a route writes there.
  struct Stop {
    int rank = 0;
    int account = 0;
  };

  /// A trip, with what is the same for every tensor that makes it. A large model has millions of those.
  struct Repeat : Trip {
    Bucket* bucket = nullptr;  // The one that is being filled for its path.
    Strides packed = {};       // Of its box, in a bucket.
    std::vector<Stop> stops = {};
    std::vector<Stop> rider_stops = {};
    int sent_account = 0;
  };

  /// All that is the same for the tensors of one pattern. Accounts are numbered within it.
  struct Itinerary {
    std::vector<Repeat> trips;
    std::vector<Account> accounts;
    Strides in_tensor;
  };

  void add_buffer(int index) {
    const BufferRow& row = planner_.target().tables().buffers[index];
    for (int member = 0; member < std::ssize(row.tensors); ++member) {
      const int tensor = planner_.source_tensor(row.tensors[member]);
      if (tensor == kNotCovered || schedule_.is_frozen(index, member) != frozen_) continue;
      const Itinerary& itinerary = itinerary_of(row, member);
      if (bookkeeper_)
        first_ = {bookkeeper_->open(itinerary.accounts, index, row.tensors[member]), itinerary.in_tensor};
      const std::span<const int> source_rows = planner_.source().rows_of(tensor);
      for (const Repeat& trip : itinerary.trips) add_trip(trip, source_rows[trip.route.source.use], index);
    }
    if (!frozen_) add_padding(index, row.label.dtype);
  }

  const Itinerary& itinerary_of(const BufferRow& row, int member) {
    // A bucket may be packed before there is room for its group, so a rider can only write in place.
    const bool in_place = step_ == 0;
    const auto [entry, is_new] = itineraries_.try_emplace({planner_.pattern(row, member), in_place});
    Itinerary& itinerary = entry->second;
    if (!is_new) return itinerary;

    itinerary.in_tensor = row_major(planner_.target().tables().cuts[row.cut].members[member]);
    std::vector<Route> routes = planner_.routes(row, member, process_);
    for (Trip& trip : in_place ? shared_trips(std::move(routes), process_) : separate_trips(std::move(routes))) {
      Repeat& repeat = itinerary.trips.emplace_back(Repeat{std::move(trip)});
      const Route& route = repeat.route;
      repeat.bucket = &filling_.try_emplace(route.path, Bucket{{kNoStep, {}}, route.path}).first->second;
      repeat.packed = row_major(shape_of(route.box));
      if (route.path.sender == process_ && !route.path.readers.empty()) {
        std::vector<int> elsewhere = route.target_ranks;
        std::erase_if(elsewhere, [&](int rank) { return is_here(rank); });
        repeat.sent_account = enter(itinerary, Account::Kind::sent, route, elsewhere);
      }
      repeat.stops = stops_of(itinerary, route);
      if (repeat.rider) repeat.rider_stops = stops_of(itinerary, *repeat.rider);
    }
    return itinerary;
  }

  [[nodiscard]] bool is_here(int rank) const { return planner_.hosting().target_process[rank] == process_; }

  int enter(Itinerary& itinerary, Account::Kind kind, const Route& route, const std::vector<int>& ranks) {
    return bookkeeper_ ? bookkeeper_->enter(itinerary.accounts, kind, *route.target, ranks, element_count(route.box))
                       : 0;
  }

  std::vector<Stop> stops_of(Itinerary& itinerary, const Route& route) {
    const Account::Kind kind = route.path.sender == process_ ? Account::Kind::kept : Account::Kind::received;
    std::vector<Stop> stops;
    for (const int rank : route.target_ranks) {
      if (is_here(rank)) stops.push_back({rank, enter(itinerary, kind, route, {rank})});
    }
    return stops;
  }

  /// For an account of the tensor at hand.
  [[nodiscard]] Entry entry_for(int account) const { return {first_.tally + account, first_.strides}; }

  void add_padding(int row, DType dtype) {
    for (const auto& [rank, local] : schedule_.targets.ranks()) {
      const std::optional<std::size_t> held = LocalRanks::find(local, row);
      if (!held) continue;
      for (const Interval& range : local.holdings[*held].share->padding) {
        local_.add(step_, {range}, view_of(Copy::kZeros, dtype, range),
                   view_of(schedule_.targets.number(rank, row), dtype, range));
      }
    }
  }

  [[nodiscard]] View source_of(const Route& route, int row) const {
    return view_of(schedule_.sources.number(route.source.rank, row),
                   planner_.source().tables().buffers[row].label.dtype, *route.source.part, route.box);
  }

  [[nodiscard]] View target_of(const Route& route, int rank, int row) const {
    return view_of(schedule_.targets.number(rank, row), planner_.target().tables().buffers[row].label.dtype,
                   *route.target, route.box);
  }

  void add_trip(const Repeat& trip, int source_row, int row) {
    const Route& route = trip.route;
    const DType dtype = planner_.target().tables().buffers[row].label.dtype;
    if (route.path.sender != process_) {
      return add_to_buckets(trip, dtype, [&](std::vector<Copy>& table, Interval range, const View& bucket) {
        for (const auto [rank, account] : trip.stops) {
          append_copies(table, route.box, range, bucket, target_of(route, rank, row), entry_for(account));
        }
      });
    }

    const View source = source_of(route, source_row);
    for (const auto [rank, account] : trip.stops) {
      local_.add(step_, route.box, source, target_of(route, rank, row), entry_for(account));
    }
    if (route.path.readers.empty()) return;
    const Entry sent = delta_ ? Entry() : entry_for(trip.sent_account);
    add_to_buckets(trip, dtype, [&](std::vector<Copy>& table, Interval range, const View& bucket) {
      if (delta_) append_copies(trip.bucket->contents, route.box, range, bucket, bucket, entry_for(trip.sent_account));
      if (!trip.rider) return append_copies(table, route.box, range, source, bucket, sent);
      // A device can pair two copies of the same rows if the left one comes just before the right one.
      const Route& rider = *trip.rider;
      const bool sent_is_left = route.box[1].begin < rider.box[1].begin;
      for (const Interval part : split_at_rows(range, route.box[1].size())) {
        if (part.size() == 0) continue;
        if (sent_is_left) append_copies(table, route.box, part, source, bucket, sent);
        for (const auto [rank, account] : trip.rider_stops) {
          append_copies(table, rider.box, part, source_of(rider, source_row), target_of(rider, rank, row),
                        entry_for(account));
        }
        if (!sent_is_left) append_copies(table, route.box, part, source, bucket, sent);
      }
    });
  }

  /// A box travels row-major, in the target's type, and runs on into the next bucket when one is full.
  template <class Append>
  void add_to_buckets(const Repeat& trip, DType dtype, Append append) {
    Bucket& bucket = *trip.bucket;
    if (std::exchange(bucket.task.step, step_) != step_) {
      bucket.round = frozen_ ? std::numeric_limits<std::int32_t>::min() : 0;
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
    const std::vector<Path> hops = hops_of(bucket.path, planner_.hosting().host, relays_);
    for (int hop = 0; hop < std::ssize(hops); ++hop) {
      const bool sends = hops[hop].sender == process_;
      if (!sends && !std::ranges::binary_search(hops[hop].readers, process_)) continue;
      // A copy has no spare capacity, which adds up over a large model.
      Bucket& leg = (sends ? schedule_.outgoing : schedule_.incoming).emplace_back(bucket);
      if (hops.size() > 1) leg.course = std::exchange(leg.path, hops[hop]);
      leg.round += hop;
      if (sends && hop > 0) turn_round(leg.task);
    }
    bucket.task.copies.clear();
    bucket.contents.clear();
    bucket.bytes = 0;
    ++bucket.round;
  }

  const Planner& planner_;
  int process_;
  std::int64_t capacity_;
  Relays relays_;
  bool delta_;
  Schedule& schedule_;

  int step_ = 0;
  bool frozen_ = false;
  std::map<std::pair<Planner::Pattern, bool>, Itinerary> itineraries_;
  std::map<Path, Bucket> filling_;
  std::vector<Bucket*> open_;  // Those of them that this step has used.
  TaskCutter local_;
  std::optional<Bookkeeper> bookkeeper_;
  Entry first_;  // Of the accounts of the tensor at hand.
};

void put_in_global_order(std::vector<Bucket>& buckets, int processes) {
  std::ranges::sort(buckets, std::less(), [&](const Bucket& bucket) { return wave_of(bucket, processes); });
}

void link_relays(Schedule& schedule, int process) {
  std::unordered_map<std::uint64_t, std::size_t> unpacked_with;
  for (std::size_t index = 0; index < schedule.incoming.size(); ++index) {
    if (schedule.incoming[index].course) unpacked_with[schedule.incoming[index].id] = index + 1;
  }
  for (Bucket& bucket : schedule.outgoing) {
    if (!bucket.course || bucket.course->sender == process) continue;
    bucket.unpacked_first = unpacked_with.at(bucket.id);
    schedule.relays = true;
  }
}

Frozen find_frozen(const Planner& planner, std::span<const std::string> names) {
  if (names.empty()) return {};
  const std::set<std::string_view> named(names.begin(), names.end());
  const std::vector<Tensor>& tensors = planner.target().tables().tensors;
  Frozen frozen{std::vector<bool>(planner.source().tables().tensors.size()), std::vector<bool>(tensors.size())};
  bool any = false;
  for (const BufferRow& row : planner.target().tables().buffers) {
    if (row.label.delivery != Delivery::shards) continue;
    for (const int tensor : row.tensors) {
      if (planner.source_tensor(tensor) == kNotCovered || !named.contains(tensors[tensor].name)) continue;
      frozen.in_source[planner.source_tensor(tensor)] = frozen.in_target[tensor] = any = true;
    }
  }
  return any ? frozen : Frozen();
}

}  // namespace

bool Schedule::is_frozen(int row, int member) const {
  if (frozen.in_target.empty()) return false;
  const BufferRow& buffer = targets.tables().buffers[row];
  return buffer.label.delivery == Delivery::shards && frozen.in_target[buffer.tensors[member]];
}

Wave wave_of(const Bucket& bucket, int processes) {
  const Path& path = bucket.course ? *bucket.course : bucket.path;
  return {bucket.task.step, bucket.round, (path.readers.front() - path.sender + processes) % processes,
          path.readers.size() > 1 ? &path : nullptr};
}

std::strong_ordering Wave::operator<=>(const Wave& other) const {
  const auto key = [](const Wave& wave) {
    return std::tuple(wave.step, wave.round, wave.distance, wave.path != nullptr);
  };
  const std::strong_ordering order = key(*this) <=> key(other);
  return std::is_neq(order) || path == nullptr ? order : *path <=> *other.path;
}

std::vector<int> peers_of(const Schedule& schedule) {
  std::set<int> peers;
  for (const Bucket& bucket : schedule.incoming) peers.insert(bucket.path.sender);
  for (const Bucket& bucket : schedule.outgoing) peers.insert(bucket.path.readers.begin(), bucket.path.readers.end());
  return {peers.begin(), peers.end()};
}

Schedule make_schedule(const Planner& planner, int process, const ScheduleOptions& options) {
  const Hosting& hosting = planner.hosting();
  Schedule schedule;
  schedule.sources = LocalRanks(planner.source().layout(), hosting.source_process, process, 0);
  schedule.targets =
      LocalRanks(planner.target().layout(), hosting.target_process, process, schedule.sources.end_number());
  schedule.steps = make_steps(planner, options.group_bytes);
  if (options.digest) schedule.books.emplace();
  const std::vector<Tensor>& tensors = planner.target().tables().tensors;
  for (int tensor = 0; tensor < std::ssize(tensors); ++tensor) {
    schedule.is_partial |= planner.source_tensor(tensor) == kNotCovered && element_count(tensors[tensor].shape) > 0;
  }

  Scheduler scheduler(planner, process, options, schedule);
  schedule.frozen = find_frozen(planner, options.frozen);
  if (Frozen& frozen = schedule.frozen; !frozen.in_target.empty()) {
    scheduler.add_step(0, true);
    frozen.local = schedule.local.size();
    frozen.outgoing = schedule.outgoing.size();
    frozen.incoming = schedule.incoming.size();
  }
  for (int step = 0; step < std::ssize(schedule.steps); ++step) scheduler.add_step(step, false);
  put_in_global_order(schedule.outgoing, static_cast<int>(hosting.host.size()));
  put_in_global_order(schedule.incoming, static_cast<int>(hosting.host.size()));
  link_relays(schedule, process);
  return schedule;
}

std::int64_t table_bytes(const Schedule& schedule) {
  std::size_t bytes = 0;
  for (const Task& task : schedule.local) bytes += sizeof(Task) + task.copies.size() * sizeof(Copy);
  for (const auto* buckets : {&schedule.outgoing, &schedule.incoming}) {
    for (const Bucket& bucket : *buckets) {
      bytes += sizeof(Bucket) + (bucket.task.copies.size() + bucket.contents.size()) * sizeof(Copy);
    }
  }
  if (schedule.books) bytes += schedule.books->accounts.size() * (sizeof(Account) + sizeof(Tally) + sizeof(Digest));
  return static_cast<std::int64_t>(bytes + schedule.targets.end_number() * (sizeof(Holding) + sizeof(Location)));
}

}  // namespace reshard
