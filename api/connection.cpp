#include <algorithm>

#include <reshard/connection.h>
#include <reshard/staged.h>

#include "api/data_plane.h"
#include "api/rendezvous.h"
#include "interface/fail.h"
#include "interface/hasher.h"
#include "resharder/cpu/cpu_device.h"
#include "resharder/updater.h"

namespace reshard {
namespace {

// Raised with any change to what processes say to one another, or to how they derive their schedules.
constexpr int kProtocolVersion = 3;

// More threads than this add nothing once the memory is saturated.
constexpr int kMaxDefaultThreads = 8;
constexpr int kMaxThreads = 256;

void check(const Options& options) {
  require_valid_timeout(options.timeout);
  if (options.group_bytes < 1) fail("the group size must be positive, not {}", options.group_bytes);
  if (options.only && options.only->empty()) fail("the option 'only' names no tensor, so nothing would be updated");
  if (const int threads = options.threads.value_or(1); threads < 1 || threads > kMaxThreads) {
    fail("the number of threads must be from 1 to {}, not {}", kMaxThreads, threads);
  }
}

std::string describe(const Subset& subset) {
  if (!subset) return "all tensors";
  std::vector<std::string> names = *subset;
  std::ranges::sort(names);
  Hasher hasher;
  for (const std::string& name : names) hasher.add(name);
  return fmt::format("only {} tensors, digest {:016x}", names.size(), hasher.digest());
}

/// A swap would otherwise put in bytes that no update wrote, or leave some out.
void check_staged(std::span<Sink* const> sinks, const Subset& subset) {
  for (const Sink* sink : sinks) {
    const auto* staged = dynamic_cast<const StagedSink*>(sink);
    if (staged != nullptr && describe(staged->only()) != describe(subset)) {
      fail("a StagedSink was made for {}, but the connection is for {}", describe(staged->only()), describe(subset));
    }
  }
}

std::string terms_of(const Options& options) {
  constexpr std::array kChoices{"automatic", "shared memory", "network"};
  return fmt::format(
      "connecting\nprotocol version {}\nbucket size {}\ngroup size {}\ntransport {}\n{}\ndigest {}\ncompare replicas "
      "{}",
      kProtocolVersion, options.bucket_bytes ? std::to_string(*options.bucket_bytes) : "default", options.group_bytes,
      kChoices.at(static_cast<std::size_t>(options.transport)), describe(options.only), options.digest,
      options.compare_replicas);
}

/// The figures that are the same for every update.
Report standing_report(const Schedule& schedule, std::int64_t buffer_bytes) {
  Report report{.buckets_sent = std::ssize(schedule.outgoing), .working_bytes = buffer_bytes + table_bytes(schedule)};
  for (const Bucket& bucket : schedule.outgoing) report.bytes_sent += bucket.bytes * std::ssize(bucket.path.readers);
  for (const Bucket& bucket : schedule.incoming) report.bytes_received += bucket.bytes;
  return report;
}

}  // namespace

/// Each member refers only to those before it.
struct Connection::State {
  ProcessGroup group;
  Agreement agreement;
  std::optional<Roster> roster = {};
  Schedule schedule = {};
  std::optional<DataPlane> data_plane = {};
  std::optional<CpuDevice> device = {};
  std::optional<Updater> updater = {};
  Report report = {};
};

Connection::Connection(const ProcessGroup& group, std::vector<ShardSource*> sources, std::vector<Sink*> sinks,
                       const Options& options)
    : state_(new State{group, Agreement(control_of(group), options.timeout)}) {
  Agreement& agreement = state_->agreement;
  Schedule& schedule = state_->schedule;
  agreement.together(terms_of(options), [&] {
    check(options);
    check_staged(sinks, options.only);
  });

  Endpoints endpoints{std::move(sources), std::move(sinks)};
  const Roster& roster = state_->roster.emplace(meet(agreement, endpoints));
  std::optional<ReplicaCheck> replica_check;
  agreement.together("planning", [&] {
    const std::int64_t bucket_bytes = choose_bucket_bytes(options, roster.target, roster.hosting);
    const Planner planner(roster.source, roster.target, roster.hosting, options.only);
    schedule = make_schedule(planner, group.process(), {bucket_bytes, options.group_bytes, options.digest});
    if (options.compare_replicas) replica_check.emplace(planner.source(), schedule.sources, options.only);
  });

  const int threads = options.threads.value_or(std::min(roster.cores, kMaxDefaultThreads));
  const DataPlane& data_plane = state_->data_plane.emplace(agreement, roster, schedule, options.transport, threads);
  agreement.together("starting the emitter", [&] {
    const Updater& updater =
        state_->updater.emplace(schedule, std::move(endpoints), data_plane.wiring(), state_->device.emplace(threads),
                                agreement, std::move(replica_check));
    state_->report = standing_report(schedule, data_plane.bytes() + updater.staging_bytes());
    state_->report.threads = threads;
  });
}

Connection::Connection(Connection&& other) noexcept = default;
Connection& Connection::operator=(Connection&& other) noexcept = default;
Connection::~Connection() = default;

Report Connection::update(Version version) {
  const Outcome outcome = state_->updater->update(version);
  Report report = state_->report;
  report.prepare = outcome.prepare;
  report.stream = outcome.stream;
  report.commit = outcome.commit;
  report.digest = outcome.digest;
  return report;
}

Audit Connection::audit() { return state_->updater->audit(); }

}  // namespace reshard
