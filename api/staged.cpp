#include <algorithm>
#include <map>
#include <mutex>
#include <tuple>
#include <unordered_set>

#include <reshard/memory.h>
#include <reshard/staged.h>

#include "api/sparse_delta.h"
#include "backends/devices/cuda/gpu.h"
#include "interface/layout/geometry.h"
#include "interface/layout/tables.h"
#include "interface/memory_checks.h"
#include "interface/support/fail.h"
#include "interface/support/posix.h"
#include "resharder/collective/collective.h"
#include "resharder/plan/grouping.h"
#include "resharder/plan/planner.h"
#include "resharder/update/overlap_check.h"

namespace reshard {
namespace swapping {

/// The part of one rank's buffers that an update writes in place, as a model of its own.
struct WrittenShards {
  std::vector<Buffer> buffers;
  std::vector<std::size_t> places;  ///< Of each among the rank's buffers.
  Subset only;
};

WrittenShards written_shards(const Layout& layout, std::span<const LocalBuffer> held, const Subset& only) {
  std::unordered_set<std::string_view> names;
  if (only) names.insert(only->begin(), only->end());
  const auto is_covered = [&](int tensor) { return !only || names.contains(layout.tensors()[tensor].name); };

  WrittenShards shards;
  std::vector<std::string> written;
  bool leaves_some_out = false;
  // Buffers with the same contents get the same names, so that they may share memory here too.
  std::map<std::tuple<std::vector<int>, const Shard*, DType>, std::size_t> firsts;
  for (std::size_t place = 0; place < held.size(); ++place) {
    const auto& [label, sharding, tensors] = *held[place].row;
    const Shard& shard = *held[place].shard;
    if (label.delivery != Delivery::shards || held[place].bytes() == 0) continue;
    if (!tensors.empty() && std::ranges::none_of(tensors, is_covered)) continue;
    shards.places.push_back(place);
    Buffer& buffer = shards.buffers.emplace_back(Buffer{label.name, label.dtype, shard.shape, {}});
    const std::size_t first = firsts.try_emplace({tensors, &shard, label.dtype}, place).first->second;
    const auto add = [&](const Shape& shape, std::int64_t offset, const Strides& strides, bool is_written) {
      const Tensor tensor{fmt::format("{}/{}", first, buffer.pieces.size()), shape};
      buffer.pieces.push_back({tensor, whole(shape), offset, strides});
      if (is_written && first == place) written.push_back(tensor.name);
      leaves_some_out |= !is_written;
    };
    if (std::ranges::all_of(tensors, is_covered)) {
      add(shard.shape, 0, {}, true);
      continue;
    }
    for (const Slice& slice : shard.slices) {
      add(shape_of(slice.box), slice.offset, slice.strides, is_covered(tensors[slice.member]));
    }
    for (const Interval& padding : shard.padding) add({padding.size()}, padding.begin, {}, true);
  }
  if (written.empty()) return {};
  if (leaves_some_out) shards.only = std::move(written);
  return shards;
}

/// Copies staged shards to where the engine has them: by a sparse delta if it can, or else by an update within this
/// process.
class ShardCopier {
 public:
  ShardCopier(const WrittenShards& shards, std::span<const Memory> staged, const Options& options)
      : places_(shards.places),
        shown_(places_.size()),
        live_(places_.size()),
        source_(Layout({shards.buffers}), 0, shown_),
        sink_(source_.layout(), 0, live_),
        connection_(ProcessGroup::alone(), {&source_}, {&sink_},
                    {.threads = options.threads, .only = shards.only, .digest = false, .device = options.device}) {
    std::vector<ConstMemory> written(places_.size());
    pick(staged, written);
    for (std::size_t index = 0; index < places_.size(); ++index) source_.rebind(index, written[index]);
    if (options.delta && !shards.only) delta_.emplace(std::move(written), options.device);
  }

  /// While the engine serves. `show` gives its weights(), if it has any.
  void compare_with(const auto& show, std::size_t buffers) {
    if (!delta_) return;
    delta_->clear();
    // The swap then copies everything, and meets any fault that lasts.
    static_cast<void>(Collective::failure_of([&] {
      const std::span<const ConstMemory> weights = show();
      if (weights.size() != buffers) return;
      pick(weights, shown_);
      delta_->find(shown_);
    }));
  }

  void copy_to(std::span<const Memory> live, bool had_weights, Version version, Stream stream) {
    pick(live, live_);
    if (delta_ && had_weights && delta_->apply(live_, stream)) return;
    for (std::size_t index = 0; index < places_.size(); ++index) sink_.rebind(index, live_[index]);
    // Whether the engine can take a part of a version has been settled, even if the last copy failed.
    sink_.commit(version);
    connection_.update(version, stream);
  }

 private:
  void pick(const auto& of_all_buffers, auto& of_written) const {
    std::ranges::transform(places_, of_written.begin(), [&](std::size_t place) { return of_all_buffers[place]; });
  }

  std::vector<std::size_t> places_;
  std::vector<ConstMemory> shown_;
  std::vector<Memory> live_;
  MemorySource source_;
  MemorySink sink_;
  Connection connection_;
  std::optional<SparseDelta> delta_;
};

/// The groups of one update, as they came.
class KeptGroups {
 public:
  KeptGroups(std::size_t buffers, std::size_t bytes) : memory_(std::make_shared<Mapping>(Mapping::anonymous(bytes))) {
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
    const Memory room = memory_->bytes().subspan(used_);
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
    groups_.push_back({room.first(group.flat.size()), std::span(entries_).last(group.entries.size()), memory_});
  }

  [[nodiscard]] std::span<const TensorGroup> groups() const { return groups_; }

 private:
  std::shared_ptr<const Mapping> memory_;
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

bool leaves_any_out(const Layout& layout, const Subset& only) {
  if (!only) return false;
  const std::unordered_set<std::string_view> names(only->begin(), only->end());
  return std::ranges::any_of(layout.tensors(), [&](const Tensor& tensor) {
    return !names.contains(tensor.name) && element_count(tensor.shape) > 0;
  });
}

/// A wrong rank is left for Connection, which refuses it on every process.
std::vector<LocalBuffer> held_by(const Layout& layout, int rank) {
  return rank >= 0 && rank < layout.ranks() ? local_buffers(layout, rank) : std::vector<LocalBuffer>();
}

}  // namespace swapping

using namespace swapping;

struct StagedSink::State {
  Sink& sink;
  Subset only;
  std::optional<int> device;
  Layout layout = sink.layout();
  int rank = sink.rank();
  std::vector<LocalBuffer> held = held_by(layout, rank);
  bool is_subset = leaves_any_out(layout, only);
  Mapping shard_memory = Mapping::anonymous(room_for(held, Delivery::shards));
  std::shared_ptr<void> pin = {};   ///< A GPU then swaps the shards in with no help from the CPU.
  std::vector<Memory> shards = {};  ///< For each of `held`.
  std::optional<ShardCopier> copier = {};
  KeptGroups groups{held.size(), room_for(held, Delivery::tensors)};
  std::mutex mutex = {};  ///< Guards the two versions. A swap holds it throughout.
  std::optional<Version> staged = {};
  std::optional<Version> unswapped = {};  ///< The last one staged, even if it has been discarded since.
  OverlapCheck overlap_check = {};

  void check(std::span<const Memory> live) {
    if (sink.layout() != layout || sink.rank() != rank) fail("its layout or rank has changed since it was wrapped");
    for (std::size_t index = 0; index < held.size(); ++index) {
      if (held[index].row->label.delivery != Delivery::shards) continue;
      check_count(live.size(), held.size());
      check_memory(live[index], std::ssize(shards[index]), held[index]);
      overlap_check.place(index, live[index].data());
    }
    overlap_check.run();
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
    state_->overlap_check.add("the engine", state_->layout, local_buffer, true);
    room = room.subspan(round_up(bytes, kAlignment));
  }
  const WrittenShards written = written_shards(state_->layout, state_->held, options.only);
  if (!written.buffers.empty()) state_->copier.emplace(written, state_->shards, options);
  if (options.device) state_->pin = cuda::open_gpu(*options.device).pin(state_->shard_memory.bytes());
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
  if (state.is_subset && !has_weights) {
    fail("the engine has lost its weights, and version {} has only some of them", staged);
  }

  const std::span<const Memory> live = state.sink.begin(staged);
  Aftermath aftermath = Aftermath::untouched;
  try {
    within("the wrapped sink", [&] { state.check(live); });
    aftermath = Aftermath::incomplete;
    if (state.copier) state.copier->copy_to(live, has_weights, staged, stream);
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

const Layout& StagedSink::layout() const { return state_->layout; }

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
  const auto show = [&] { return sink.has_weights() ? sink.weights() : std::span<const ConstMemory>(); };
  if (state_->copier) state_->copier->compare_with(show, state_->held.size());
  state_->set_staged(version);
}

void StagedSink::abort(Aftermath /*aftermath*/) noexcept { state_->set_staged({}); }

}  // namespace reshard
