#include <algorithm>
#include <mutex>

#include <reshard/staged.h>

#include "api/staging/shard_swap.h"
#include "backends/devices/cpu/cpu_device.h"
#include "backends/devices/cuda/address_table.h"
#include "interface/layout/geometry.h"
#include "interface/support/fail.h"
#include "interface/support/host.h"
#include "resharder/plan/grouping.h"
#include "resharder/plan/tasks.h"

namespace reshard {
namespace staging {

/// Copies a swap's ranges from staged memory to an engine on the host, on several threads.
class HostCopier {
 public:
  HostCopier(const ShardSwap& swap, std::span<const Memory> staged, int threads)
      : device_(threads), locations_(2 * staged.size()) {
    for (std::size_t index = 0; index < staged.size(); ++index) locations_[2 * index].address = staged[index].data();
    TaskSplitter splitter(tasks_);
    for (const auto& [buffer, elements] : swap.ranges()) {
      const auto number = static_cast<std::int32_t>(2 * buffer);
      const DType dtype = swap.buffers()[buffer].row->label.dtype;
      splitter.add(0, {elements}, view_of(number, dtype, elements), view_of(number + 1, dtype, elements));
    }
    splitter.close();
  }

  void copy_to(std::span<const Memory> live) {
    for (std::size_t index = 0; index < std::min(live.size(), locations_.size() / 2); ++index)
      locations_[2 * index + 1].address = live[index].data();
    run_tasks(device_, tasks_, {.copies = {}, .buffers = locations_, .bypass_cache = true});
  }

 private:
  CpuDevice device_;
  std::vector<Location> locations_;  ///< Of each buffer's staged copy, and then of the engine's.
  std::vector<Task> tasks_;
};

/// The groups of one update, as they came.
class KeptGroups {
 public:
  KeptGroups(std::size_t buffers, std::size_t bytes) : memory_(allocate_on_host(bytes)) {
    entries_.reserve(buffers);
    groups_.reserve(buffers);
  }

  void clear() {
    entries_.clear();
    groups_.clear();
    used_ = 0;
  }

  /// The entries' names and shapes are pointed at those in `held`, which outlast the connection.
  void keep(const TensorGroup& group, std::span<const LocalBuffer> held) {
    const Memory room = memory_.bytes.subspan(used_);
    if (group.flat.size() > room.size() || group.entries.size() > entries_.capacity() - entries_.size()) {
      fail("a staged sink was given more groups than its layout has");
    }
    std::ranges::copy(group.flat, room.begin());
    used_ += group.flat.size();
    for (const TensorGroup::Entry& entry : group.entries) {
      const LocalBuffer& local_buffer = held[entry.index];
      entries_.push_back({local_buffer.row->label.name, entry.dtype, local_buffer.shard->shape, entry.index,
                          room.subspan(entry.bytes.data() - group.flat.data(), entry.bytes.size())});
    }
    groups_.push_back({room.first(group.flat.size()), std::span(entries_).last(group.entries.size()), memory_.owner});
  }

  [[nodiscard]] std::span<const TensorGroup> groups() const { return groups_; }

 private:
  Allocation memory_;
  std::size_t used_ = 0;
  std::vector<TensorGroup::Entry> entries_;  ///< Never grows beyond what was reserved, as the groups point into it.
  std::vector<TensorGroup> groups_;
};

std::size_t room_for(std::span<const LocalBuffer> held, Delivery delivery) {
  std::size_t bytes = 0;
  for (const LocalBuffer& local_buffer : held) {
    if (local_buffer.row->label.delivery == delivery) bytes += round_up(local_buffer.bytes(), kAlignment);
  }
  return bytes;
}

}  // namespace staging

using namespace staging;

struct StagedSink::State {
  Sink& sink;
  Subset only;
  std::optional<int> device;
  int rank = sink.rank();
  ShardSwap swap{sink.layout(), rank, only};
  std::span<const LocalBuffer> held = swap.buffers();
  Mapping shard_memory = Mapping::anonymous(room_for(held, Delivery::shards));
  std::shared_ptr<void> pin = {};              ///< A GPU then swaps the shards in with no help from the CPU.
  std::vector<Memory> shards = {};             ///< For each of `held`.
  std::optional<HostCopier> host_copier = {};  ///< Without a GPU.
  KeptGroups groups{held.size(), room_for(held, Delivery::tensors)};
  std::mutex mutex = {};  ///< Guards the two versions. A swap holds it throughout.
  std::optional<Version> staged = {};
  std::optional<Version> unswapped = {};  ///< The last one staged, even if it has been discarded since.

  void check(std::span<const Memory> live) {
    if (sink.layout() != swap.layout() || sink.rank() != rank)
      fail("its layout or rank has changed since it was wrapped");
    swap.check(live);
    for (std::size_t index = 0; device && index < held.size(); ++index) {
      if (shards[index].empty()) continue;
      const auto name = [&] { return held[index].row->label.name; };
      static_cast<void>(cuda::usable_region_of(cuda::open_gpu(*device), live[index].data(), name));
    }
  }

  void copy_ranges(std::span<const Memory> live, Stream stream) {
    if (host_copier) return host_copier->copy_to(live);
    const cuda::Gpu& gpu = cuda::open_gpu(*device);
    for (const auto& [buffer, elements] : swap.ranges()) {
      const std::int64_t size = size_of(held[buffer].row->label.dtype);
      gpu.copy(&live[buffer][elements.begin * size],
               shards[buffer].subspan(elements.begin * size, elements.size() * size), stream);
    }
    gpu.finish(stream);
  }

  void set_staged(std::optional<Version> version) {
    const std::scoped_lock lock(mutex);
    staged = version;
    if (version) unswapped = version;
  }
};

StagedSink::StagedSink(Sink& sink, const Options& options) try : state_(new State{sink, options.only, options.device}) {
  Memory room = state_->shard_memory.bytes();
  for (const LocalBuffer& local_buffer : state_->held) {
    const std::int64_t bytes = local_buffer.row->label.delivery == Delivery::shards ? local_buffer.bytes() : 0;
    state_->shards.push_back(room.first(bytes));
    room = room.subspan(round_up(bytes, kAlignment));
  }
  if (options.device) {
    state_->pin = cuda::open_gpu(*options.device).pin(state_->shard_memory.bytes());
  } else {
    const std::vector<int> cores = allowed_cores();
    state_->host_copier.emplace(state_->swap, state_->shards,
                                threads_for(options.threads, fair_share(cores, {&cores, 1})));
  }
  if (options.delta)
    state_->swap.use_deltas(std::vector<ConstMemory>(state_->shards.begin(), state_->shards.end()), options.device);
} catch (...) {
  rethrow_explained();
}

StagedSink::~StagedSink() = default;

std::optional<Version> StagedSink::staged() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->staged;
}

// NOLINTNEXTLINE(bugprone-exception-escape): it is not the swap that the check has in mind.
Version StagedSink::swap(std::optional<Version> version, Stream stream) {
  State& state = *state_;
  const std::scoped_lock lock(state.mutex);
  if (!state.staged) fail("no version is staged: an update must succeed before each swap");
  const Version staged = *state.staged;
  if (version.value_or(staged) != staged) fail("version {} is not staged; version {} is", *version, staged);
  const bool has_weights = state.sink.has_weights();
  if (state.swap.is_subset() && !has_weights) {
    fail("the engine has lost its weights, and version {} has only some of them", staged);
  }

  const std::span<const Memory> live = state.sink.begin(staged);
  Aftermath aftermath = Aftermath::untouched;
  try {
    within("the wrapped sink", [&] { state.check(live); });
    aftermath = Aftermath::incomplete;
    if (!has_weights || !state.swap.write_changes(live, stream)) state.copy_ranges(live, stream);
    for (TensorGroup group : state.groups.groups()) {
      group.device = state.device;
      group.stream = stream;
      state.sink.take(group);
    }
    if (state.device) cuda::open_gpu(*state.device).finish(stream);
    state.sink.commit(staged);
  } catch (...) {
    state.sink.abort(aftermath);
    throw;
  }
  state.staged = state.unswapped = std::nullopt;
  return staged;
}

/// A swap would otherwise put in bytes that no update wrote, or leave some out.
void StagedSink::check_subset(const Subset& only) const {
  if (describe(state_->only) == describe(only)) return;
  fail("a StagedSink was made for {}, but the connection is for {}", describe(state_->only), describe(only));
}

const Layout& StagedSink::layout() const { return state_->swap.layout(); }

int StagedSink::rank() const { return state_->rank; }

std::span<const Memory> StagedSink::begin(Version /*version*/) {
  state_->set_staged({});
  state_->groups.clear();
  return state_->shards;
}

bool StagedSink::has_weights() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->sink.has_weights();
}

std::span<const ConstMemory> StagedSink::weights() {
  const std::scoped_lock lock(state_->mutex);
  if (state_->staged) fail("version {} is staged, and must be swapped in before an audit", *state_->staged);
  if (state_->unswapped) {
    fail("version {} was discarded before its swap, so an audit has to wait for the next one", *state_->unswapped);
  }
  return state_->sink.weights();
}

void StagedSink::take(const TensorGroup& group) { state_->groups.keep(group, state_->held); }

void StagedSink::commit(Version version) {
  // Nothing is staged, so no swap can run, and the engine's threads need not wait for this.
  Sink& sink = state_->sink;
  ShardSwap& swap = state_->swap;
  swap.compare({});
  // After a failure the swap copies everything, and meets any fault that lasts.
  static_cast<void>(failure_of([&] {
    if (swap.uses_deltas() && sink.has_weights()) swap.compare(sink.weights());
  }));
  state_->set_staged(version);
}

void StagedSink::abort(Aftermath /*aftermath*/) noexcept { state_->set_staged({}); }

}  // namespace reshard
