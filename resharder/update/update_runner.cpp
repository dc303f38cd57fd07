#include "resharder/update/update_runner.h"

#include <algorithm>
#include <tuple>

#include "interface/layout/tables.h"
#include "interface/memory_checks.h"
#include "interface/support/fail.h"
#include "resharder/digest/audit.h"

namespace reshard {
namespace {

/// How one process fared in an update, or, added up, the extremes of all. The one that waited least is the one that
/// the others waited for. No clocks are compared, so it holds between hosts.
struct WaitStats {
  std::int64_t least_wait = 0;  ///< In nanoseconds, as are the others.
  std::int64_t slowest = 0;     ///< The process with the least.
  std::int64_t longest_wait = 0;
  std::int64_t pause = 0;

  WaitStats& operator+=(const WaitStats& other) {
    if (other.least_wait < least_wait) std::tie(least_wait, slowest) = std::tie(other.least_wait, other.slowest);
    longest_wait = std::max(longest_wait, other.longest_wait);
    pause = std::max(pause, other.pause);
    return *this;
  }
};

}  // namespace

UpdateRunner::UpdateRunner(const Schedule& schedule, Endpoints endpoints, const Channels& channels, Device& device,
                           Collective& collective, std::optional<ReplicaCheck> replica_check,
                           TransformRunner* transforms)
    : schedule_(schedule),
      endpoints_(std::move(endpoints)),
      device_(device),
      collective_(collective),
      transforms_(transforms),
      locations_(schedule.targets.end_number()),
      group_buffers_(schedule, endpoints_.sinks, locations_, device),
      emitter_(channels, device, &group_buffers_),
      replica_check_(std::move(replica_check)) {
  if (schedule.digest_plan) verifier_.emplace(schedule);
  if (schedule.frozen) frozen_check_.emplace(schedule, device.gpu() ? kGpuTaskBytes : kCpuTaskBytes);
  const auto record = [&](std::string_view side, const auto& list, const LocalRanks& local,
                          std::vector<EndpointInfo>& infos) {
    for (const auto* endpoint : list) {
      const LocalRanks::Rank& buffers = local.ranks().at(endpoint->rank());
      infos.push_back({fmt::format("{} rank {}", side, endpoint->rank()), endpoint->layout(), endpoint->rank(),
                       &buffers, local_buffers(endpoint->layout(), endpoint->rank()).size()});
      for (const LocalBuffer& local_buffer : buffers.local_buffers) sizes_.push_back(local_buffer.bytes());
    }
  };
  record("source", endpoints_.sources, schedule.sources, source_infos_);
  record("target", endpoints_.sinks, schedule.targets, sink_infos_);
  for (const std::vector<EndpointInfo>* infos : {&source_infos_, &sink_infos_}) {
    for (const EndpointInfo& info : *infos) {
      const Layout& layout = transforms != nullptr && infos == &source_infos_ ? transforms->plan().layout : info.layout;
      for (const LocalBuffer& local_buffer : info.buffers->local_buffers) {
        overlap_check_.add(info.name, layout, local_buffer, infos == &sink_infos_);
      }
    }
  }
  if (transforms == nullptr) return;
  for (const ComputedBuffer& buffer : transforms->plan().computed) locations_[buffer.number].computed = &buffer;
}

Report UpdateRunner::update(Version version, Stream stream) {
  Report report;
  Clock::time_point mark = Clock::now();
  const auto lap = [&] {
    const Clock::time_point start = std::exchange(mark, Clock::now());
    return mark - start;
  };
  Aftermath aftermath = Aftermath::untouched;
  acquired_ = begun_ = 0;
  try {
    const std::optional<Clock::time_point> paused_since = prepare(version, stream);
    if (replica_check_) replica_check_->run(device_, locations_, collective_);
    const std::span<const Pass> passes = choose_passes();
    report.prepare = lap();

    aftermath = Aftermath::incomplete;
    stream_and_verify(version, passes, report);
    report.stream = lap();

    commit_sinks(version, paused_since, report);
    report.commit = lap();
  } catch (...) {
    release_sources();
    for (Sink* sink : std::span(endpoints_.sinks).first(begun_)) sink->abort(aftermath);
    throw;
  }
  committed_ = version;
  return report;
}

std::string_view UpdateRunner::terms_of(std::string_view phase, Version version) {
  return {terms_.data(),
          fmt::format_to_n(terms_.data(), terms_.size(), "{} an update\nversion {}", phase, version).size};
}

std::optional<Clock::time_point> UpdateRunner::prepare(Version version, Stream stream) {
  const std::string_view terms = terms_of("preparing", version);
  std::optional<Clock::time_point> paused_since;
  OverlapCheck::Listing listing;  // Until all have agreed, so that the later of two threads sees the earlier.
  const std::exception_ptr failure = collective_.own_failure_of([&] {
    acquire_sources(version);
    if (transforms_ != nullptr) {
      transforms_->run(terms, version, binding_of(std::span(locations_).first(schedule_.sources.end_number()), stream));
    }
    if (!std::ranges::all_of(endpoints_.sinks, &Sink::serves_during_updates)) paused_since = Clock::now();
    group_buffers_.renew(locations_);
    begin_sinks(version);
    listing = overlap_check_.run_with_others();
    device_.bind(binding_of(locations_, stream));
    group_buffers_.use_stream(stream);
  });
  const Clock::time_point ready = Clock::now();
  transforms_ != nullptr ? transforms_->agree(terms, failure)
                         : collective_.agree(terms, failure, collective_.deadline());
  waited_ = Clock::now() - ready;
  if (transforms_ != nullptr) waited_ += transforms_->totals().waited;
  return paused_since;
}

std::span<const Pass> UpdateRunner::choose_passes() {
  const std::span<const Pass> passes = schedule_.passes;
  const bool is_unchanged =
      frozen_check_ && frozen_check_->run(device_, locations_, committed_ ? &*verifier_ : nullptr, collective_);
  return is_unchanged ? passes.last(1) : passes;
}

void UpdateRunner::stream_and_verify(Version version, std::span<const Pass> passes, Report& report) {
  if (verifier_) verifier_->clear(passes.front().first_partial);
  const Deadline deadline = collective_.deadline();
  const UpdateContext update{version, locations_, verifier_ ? verifier_->partials() : std::span<PartialDigest>(),
                             deadline, committed_.has_value()};
  committed_.reset();
  Emitter::Result emitted;
  const std::exception_ptr failure = failure_of([&] {
    try {
      emitted = emitter_.run(passes, update);
    } catch (const OverflowError& error) {
      refuse(error);
    }
    for (std::size_t index = 0; index < acquired_; ++index) {
      with_context(source_infos_[index].name, [&] { endpoints_.sources[index]->confirm(); });
    }
  });
  release_sources();
  if (transforms_ != nullptr) emitted.traffic = emitted.traffic + transforms_->totals().traffic;
  report.bytes_sent = emitted.traffic.bytes_sent;
  report.bytes_received = emitted.traffic.bytes_received;
  report.buckets_sent = emitted.traffic.buckets_sent;
  DigestVerifier::Residual residual = verifier_ ? verifier_->residual() : DigestVerifier::Residual();
  const Clock::time_point streamed = Clock::now();
  collective_.all_reduce(terms_of("streaming", version), failure, std::span(&residual, 1), deadline);
  waited_ += emitted.waited + (Clock::now() - streamed);
  if (!verifier_) return;
  if (!residual.is_zero()) verifier_->explain(collective_);
  if (schedule_.digest_plan->add_up_to_model) report.digest = residual.model;
}

void UpdateRunner::commit_sinks(Version version, std::optional<Clock::time_point> paused_since, Report& report) {
  const Clock::time_point start = Clock::now();
  const std::exception_ptr failure = failure_of([&] {
    for (std::size_t index = 0; index < begun_; ++index) {
      with_context(sink_infos_[index].name, [&] { endpoints_.sinks[index]->commit(version); });
    }
  });
  const Clock::time_point end = Clock::now();
  // The last wait is still to come, and is shorter by as much as this process took to commit.
  const std::int64_t wait = std::chrono::nanoseconds(waited_ - (end - start)).count();
  const std::int64_t pause = std::chrono::nanoseconds(end - paused_since.value_or(end)).count();
  WaitStats waits{wait, collective_.control().process(), wait, pause};
  collective_.all_reduce(terms_of("committing", version), failure, std::span(&waits, 1), collective_.deadline());
  if (waits.slowest < 0 || waits.slowest >= collective_.control().processes()) {
    fail<PeerError>("a control message names process {}, and there is none such", waits.slowest);
  }
  report.pause = std::chrono::nanoseconds(waits.pause);
  report.slowest_process = static_cast<int>(waits.slowest);
  report.lag = Seconds(std::chrono::nanoseconds(waits.longest_wait)) - std::chrono::nanoseconds(waits.least_wait);
}

Audit UpdateRunner::audit(Stream stream) {
  if (!verifier_) fail("an audit needs the digest, which the options have turned off");
  if (!committed_) fail("there is nothing to audit: no update has been committed, or a later one was left incomplete");
  Audit result = reshard::audit(schedule_, *verifier_, endpoints_.sinks, device_, binding_of(locations_, stream));
  result.version = *committed_;
  return result;
}

void UpdateRunner::acquire_sources(Version version) {
  for (const EndpointInfo& info : source_infos_) {
    ShardSource& source = *endpoints_.sources[acquired_];
    with_context(info.name, [&] {
      const std::span<const ConstMemory> memory = source.acquire(version);
      ++acquired_;
      check_unchanged(source, info.layout, info.rank);
      const ReadableSource* readable = source.readable();
      if (readable == nullptr) check_count(memory.size(), info.own_buffers);
      for (std::size_t index = 0, number = info.buffers->first_number; index < info.own_buffers; ++index, ++number) {
        if (readable == nullptr)
          check_memory(memory[index], sizes_[number], info.buffers->local_buffers[index].row->label.name);
        const std::byte* address = readable == nullptr ? memory[index].data() : nullptr;
        // No copy has a source's buffer as its target.
        locations_[number] = {const_cast<std::byte*>(address), readable, index};
        overlap_check_.place(number, address);
      }
    });
  }
}

void UpdateRunner::begin_sinks(Version version) {
  for (const EndpointInfo& info : sink_infos_) {
    Sink& sink = *endpoints_.sinks[begun_];
    with_context(info.name, [&] {
      if (schedule_.is_subset && !sink.has_weights()) {
        fail("it has no weights, so it needs every tensor, but the option 'only' leaves some out");
      }
      const std::span<const Memory> memory = sink.begin(version);
      ++begun_;
      check_unchanged(sink, info.layout, info.rank);
      const std::vector<LocalBuffer>& local_buffers = info.buffers->local_buffers;
      for (std::size_t index = 0, number = info.buffers->first_number; index < local_buffers.size();
           ++index, ++number) {
        if (local_buffers[index].row->label.delivery == Delivery::tensors) continue;
        check_count(memory.size(), local_buffers.size());
        check_memory(memory[index], sizes_[number], local_buffers[index].row->label.name);
        locations_[number].address = memory[index].data();
        overlap_check_.place(number, memory[index].data());
      }
    });
  }
}

Binding UpdateRunner::binding_of(std::span<const Location> locations, Stream stream) const {
  return {locations, std::span(sizes_).first(locations.size()), [this](std::size_t number) { return name_of(number); },
          stream, collective_.deadline()};
}

std::pair<const UpdateRunner::EndpointInfo*, const LocalBuffer*> UpdateRunner::find(std::size_t number) const {
  for (const std::vector<EndpointInfo>* infos : {&source_infos_, &sink_infos_}) {
    for (const EndpointInfo& info : *infos) {
      const std::size_t index = number - info.buffers->first_number;
      if (index < info.buffers->local_buffers.size()) return {&info, &info.buffers->local_buffers[index]};
    }
  }
  fail<SystemError>("there is no buffer {}", number);
}

std::string UpdateRunner::name_of(std::size_t number) const {
  const auto [info, local_buffer] = find(number);
  return fmt::format("{}: {}", info->name, local_buffer->row->label.name);
}

void UpdateRunner::refuse(const OverflowError& error) const {
  const std::optional<TensorElement> element = element_at(*find(error.where.buffer).second, error.where.offset);
  if (!element) fail("{}: {}", name_of(error.where.buffer), error.what());
  throw InputError(
      describe_overflow(schedule_.sources.tables().tensors[element->tensor].name, element->index, error.where.to));
}

void UpdateRunner::release_sources() noexcept {
  while (acquired_ > 0) endpoints_.sources[--acquired_]->release();
}

}  // namespace reshard
