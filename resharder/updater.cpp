#include "resharder/updater.h"

#include <array>

#include "interface/fail.h"
#include "resharder/audit.h"
#include "resharder/delta_transport.h"
#include "resharder/element_at.h"
#include "resharder/memory_checks.h"
#include "resharder/on_behalf_of.h"

namespace reshard {
namespace {

/// An agreement's terms, kept off the heap.
class Terms {
 public:
  Terms(std::string_view phase, Version version)
      : size_(fmt::format_to_n(text_.data(), text_.size(), "{} an update\nversion {}", phase, version).size) {}

  operator std::string_view() const { return {text_.data(), size_}; }

 private:
  std::array<char, 64> text_{};
  std::size_t size_;
};

}  // namespace

Updater::Updater(const Schedule& schedule, Endpoints endpoints, const Wiring& wiring, Device& device,
                 Agreement& agreement, std::optional<ReplicaCheck> replica_check)
    : schedule_(schedule),
      endpoints_(std::move(endpoints)),
      wiring_(wiring),
      device_(device),
      agreement_(agreement),
      locations_(schedule.targets.end_number()),
      staging_(schedule, endpoints_.sinks, locations_, device),
      emitter_(schedule, wiring, device, staging_),
      replica_check_(std::move(replica_check)) {
  if (schedule.books) ledger_.emplace(schedule);
  if (!schedule.frozen.in_target.empty()) frozen_check_.emplace(schedule, device.gpu() ? kGpuTaskBytes : kCpuTaskBytes);
  const auto record = [&](std::string_view side, const auto& list, const LocalRanks& local,
                          std::vector<Promise>& promises) {
    for (const auto* endpoint : list) {
      const LocalRanks::Rank& buffers = local.ranks().at(endpoint->rank());
      promises.push_back(
          {fmt::format("{} rank {}", side, endpoint->rank()), endpoint->layout(), endpoint->rank(), &buffers});
      for (const Holding& holding : buffers.holdings) sizes_.push_back(holding.bytes());
    }
  };
  record("source", endpoints_.sources, schedule.sources, source_promises_);
  record("target", endpoints_.sinks, schedule.targets, sink_promises_);
  for (const std::vector<Promise>* promises : {&source_promises_, &sink_promises_}) {
    for (const Promise& promise : *promises) {
      for (const Holding& holding : promise.buffers->holdings) {
        overlap_check_.add(promise.name, promise.layout, holding, promises == &sink_promises_);
      }
    }
  }
}

Outcome Updater::update(Version version, Stream stream, bool pauses) {
  Outcome outcome;
  Clock::time_point mark = Clock::now();
  const auto lap = [&] {
    const Clock::time_point start = std::exchange(mark, Clock::now());
    return mark - start;
  };
  Aftermath aftermath = Aftermath::untouched;
  acquired_ = begun_ = 0;
  try {
    std::optional<Clock::time_point> paused_since;
    Clock::time_point ready;
    agreement_.together(Terms("preparing", version), [&] {
      acquire_sources(version);
      if (pauses) paused_since = Clock::now();
      staging_.renew(locations_);
      begin_sinks(version);
      overlap_check_.run();
      bind(locations_, stream);
      staging_.use_stream(stream);
      ready = Clock::now();
    });
    waited_ = Clock::now() - ready;
    if (replica_check_) replica_check_->run(device_, locations_, agreement_);
    const bool skips_frozen = can_skip_frozen();
    outcome.prepare = lap();

    aftermath = Aftermath::incomplete;
    stream_and_verify(version, skips_frozen, outcome);
    outcome.stream = lap();

    outcome.pace = commit_sinks(version, paused_since);
    outcome.commit = lap();
  } catch (...) {
    release_sources();
    abort_sinks(aftermath);
    throw;
  }
  committed_ = version;
  return outcome;
}

bool Updater::can_skip_frozen() {
  if (!frozen_check_) return false;
  return frozen_check_->run(device_, locations_, committed_ ? &*ledger_ : nullptr, agreement_);
}

void Updater::emit(Version version, std::span<Tally> tallies, Deadline deadline, bool skips_frozen) {
  try {
    emitter_.run(version, locations_, tallies, deadline, skips_frozen);
  } catch (const OverflowError& error) {
    refuse(error);
  }
}

void Updater::stream_and_verify(Version version, bool skips_frozen, Outcome& outcome) {
  if (ledger_) ledger_->clear(skips_frozen);
  const std::span<Tally> tallies = ledger_ ? ledger_->tallies() : std::span<Tally>();
  if (wiring_.deltas != nullptr) wiring_.deltas->begin(committed_.has_value(), tallies);
  committed_.reset();
  const Deadline deadline = agreement_.deadline();
  const std::exception_ptr failure = Agreement::failure_of([&] {
    emit(version, tallies, deadline, skips_frozen);
    confirm_sources();
  });
  release_sources();
  outcome.volume = emitter_.volume() - (wiring_.deltas != nullptr ? wiring_.deltas->finish() : Volume());
  Ledger::Balance balance = ledger_ ? ledger_->balance() : Ledger::Balance();
  const Clock::time_point streamed = Clock::now();
  agreement_.add_up(Terms("streaming", version), failure, std::span(&balance, 1), deadline);
  waited_ += emitter_.waited() + (Clock::now() - streamed);
  if (!ledger_) return;
  if (!balance.is_even()) ledger_->explain(agreement_);
  if (schedule_.books->add_up_to_model) outcome.digest = balance.model;
}

Pace Updater::commit_sinks(Version version, std::optional<Clock::time_point> paused_since) {
  const Clock::time_point start = Clock::now();
  const std::exception_ptr failure = Agreement::failure_of([&] {
    for (std::size_t index = 0; index < begun_; ++index) {
      on_behalf_of(sink_promises_[index].name, [&] { endpoints_.sinks[index]->commit(version); });
    }
  });
  const Clock::time_point end = Clock::now();
  // The last wait is still to come, and is shorter by as much as this process took to commit.
  Pace pace = Pace::of(agreement_.control().process(), waited_ - (end - start), end - paused_since.value_or(end));
  agreement_.add_up(Terms("committing", version), failure, std::span(&pace, 1), agreement_.deadline());
  if (pace.slowest < 0 || pace.slowest >= agreement_.control().processes()) {
    fail<PeerError>("a control message names process {}, and there is none such", pace.slowest);
  }
  return pace;
}

Audit Updater::audit(Stream stream) {
  if (!ledger_) fail("an audit needs the digest, which the options have turned off");
  if (!committed_) fail("there is nothing to audit: no update has been committed, or a later one was left incomplete");
  Audit result = reshard::audit(schedule_, *ledger_, endpoints_.sinks, device_,
                                [&](std::span<const Location> locations) { bind(locations, stream); });
  result.version = *committed_;
  return result;
}

void Updater::acquire_sources(Version version) {
  for (const Promise& promise : source_promises_) {
    ShardSource& source = *endpoints_.sources[acquired_];
    on_behalf_of(promise.name, [&] {
      const std::span<const ConstMemory> memory = source.acquire(version);
      ++acquired_;
      check_unchanged(source, promise.layout, promise.rank);
      const auto* readable = dynamic_cast<const ReadableSource*>(&source);
      const std::vector<Holding>& holdings = promise.buffers->holdings;
      if (readable == nullptr || !memory.empty()) check_count(memory.size(), holdings.size());
      for (std::size_t index = 0, number = promise.buffers->first_number; index < holdings.size(); ++index, ++number) {
        const std::byte* address = lent_by(readable, memory, holdings, index, sizes_[number]).data();
        // No copy has a source's buffer as its target.
        locations_[number] = {const_cast<std::byte*>(address), address == nullptr ? readable : nullptr, index};
        overlap_check_.place(number, address);
      }
    });
  }
}

void Updater::begin_sinks(Version version) {
  for (const Promise& promise : sink_promises_) {
    Sink& sink = *endpoints_.sinks[begun_];
    on_behalf_of(promise.name, [&] {
      if (schedule_.is_partial && !sink.has_weights()) {
        fail("it has no weights, so it needs every tensor, but the option 'only' leaves some out");
      }
      const std::span<const Memory> memory = sink.begin(version);
      ++begun_;
      check_unchanged(sink, promise.layout, promise.rank);
      const std::vector<Holding>& holdings = promise.buffers->holdings;
      for (std::size_t index = 0, number = promise.buffers->first_number; index < holdings.size(); ++index, ++number) {
        if (holdings[index].row->label.delivery == Delivery::tensors) continue;
        check_count(memory.size(), holdings.size());
        check_memory(memory[index], sizes_[number], holdings[index]);
        locations_[number].address = memory[index].data();
        overlap_check_.place(number, memory[index].data());
      }
    });
  }
}

void Updater::bind(std::span<const Location> locations, Stream stream) {
  device_.bind(
      {locations, sizes_, [this](std::size_t number) { return name_of(number); }, stream, agreement_.deadline()});
}

std::pair<const Updater::Promise*, const Holding*> Updater::find(std::size_t number) const {
  for (const std::vector<Promise>* promises : {&source_promises_, &sink_promises_}) {
    for (const Promise& promise : *promises) {
      const std::size_t index = number - promise.buffers->first_number;
      if (index < promise.buffers->holdings.size()) return {&promise, &promise.buffers->holdings[index]};
    }
  }
  fail<SystemError>("there is no buffer {}", number);
}

std::string Updater::name_of(std::size_t number) const {
  const auto [promise, holding] = find(number);
  return fmt::format("{}: {}", promise->name, holding->row->label.name);
}

void Updater::refuse(const OverflowError& error) const {
  const auto [promise, holding] = find(error.where.buffer);
  const std::optional<TensorElement> element = element_at(*holding, error.where.offset);
  if (!element) fail("{}: {}", name_of(error.where.buffer), error.what());
  throw InputError(describe_overflow(promise->layout.tensors()[element->tensor].name, element->index, error.where.to));
}

void Updater::confirm_sources() {
  for (std::size_t index = 0; index < acquired_; ++index) {
    on_behalf_of(source_promises_[index].name, [&] { endpoints_.sources[index]->confirm(); });
  }
}

void Updater::release_sources() noexcept {
  while (acquired_ > 0) endpoints_.sources[--acquired_]->release();
}

void Updater::abort_sinks(Aftermath aftermath) noexcept {
  for (Sink* sink : std::span(endpoints_.sinks).first(begun_)) sink->abort(aftermath);
}

}  // namespace reshard
