#include <algorithm>
#include <set>

#include <reshard/connection.h>

#include "api/connect/bootstrap.h"
#include "backends/devices/cpu/cpu_device.h"
#include "backends/devices/cuda/cuda_device.h"
#include "backends/transports/choices.h"
#include "backends/transports/transport_set.h"
#include "interface/support/fail.h"
#include "interface/support/host.h"

namespace reshard {
namespace {

// Raised with any change to what processes say to one another, or to how they derive their schedules.
constexpr int kProtocolVersion = 6;

void check(const Options& options) {
  require_valid_timeout(options.timeout);
  if (options.group_bytes < 1) fail("the group size must be positive, not {}", options.group_bytes);
  if (options.only && options.only->empty()) fail("the option 'only' names no tensor, so nothing would be updated");
  static_cast<void>(threads_for(options.threads, 1));
  if (!options.frozen.empty() && !options.digest)
    fail("frozen tensors need the digest, which is what shows that they have not changed");
  check_transport_options(options);
}

void check_frozen(std::span<const std::string> frozen, const Layout& source) {
  std::set<std::string_view> unknown(frozen.begin(), frozen.end());
  for (const Tensor& tensor : source.tensors()) unknown.erase(tensor.name);
  if (!unknown.empty()) fail("the option 'frozen' names {}, which the source does not have", *unknown.begin());
}

std::string terms_of(const Options& options) {
  return fmt::format(
      "connecting\nprotocol version {}\nbucket size {}\ngroup size {}\ntransport {}\n{}\ndigest {}\ncompare replicas "
      "{}\ndevice memory {}\nkeep device memory {}\nscales {}\ndelta {}\nfrozen: {}",
      kProtocolVersion, options.bucket_bytes ? std::to_string(*options.bucket_bytes) : "default", options.group_bytes,
      name_of(options.transport), describe(options.only), options.digest, options.compare_replicas,
      options.device_bytes, options.keep_device_memory, options.power_of_two_scales ? "powers of two" : "exact",
      options.delta, describe(options.frozen));
}

/// The first of `schedules` is the update's own.
std::unique_ptr<Device> make_device(const Options& options, std::span<const Schedule> schedules, int threads) {
  auto cpu = std::make_unique<CpuDevice>(threads);
  if (!options.device) return cpu;
  const Schedule& own = schedules.front();
  // The workspace may be one more buffer.
  cuda::CudaDevice::Workload workload{.buffers = static_cast<std::size_t>(own.targets.end_number()) + 1,
                                      .most_formula_bytes = options.device_bytes};
  if (own.frozen)
    workload.partials = std::max(DigestScan::most_partials(own.sources), DigestScan::most_partials(own.targets));
  for (const Schedule& schedule : schedules) {
    if (schedule.digest_plan) workload.partials = std::max(workload.partials, schedule.digest_plan->entries.size());
    for (const Pass& pass : schedule.passes) {
      for (const Task& task : pass.local) workload.tables.emplace_back(task.copies);
      for (const auto* buckets : {&pass.outgoing, &pass.incoming}) {
        for (const Bucket& bucket : *buckets) workload.tables.emplace_back(bucket.task.copies);
      }
    }
  }
  return std::make_unique<cuda::CudaDevice>(cuda::open_gpu(*options.device), workload, std::move(cpu));
}

}  // namespace

std::map<std::string, double> Report::metrics() const {
  return {
      {"prepare_seconds", prepare.count()}, {"stream_seconds", stream.count()}, {"commit_seconds", commit.count()},
      {"pause_seconds", pause.count()},     {"lag_seconds", lag.count()},       {"slowest_process", slowest_process},
      {"bytes_sent", bytes_sent},           {"bytes_received", bytes_received}, {"buckets_sent", buckets_sent},
      {"working_bytes", working_bytes},     {"device_bytes", device_bytes}};
}

/// Each member refers only to those before it.
struct Connection::State {
  ProcessGroup group;
  Collective collective;
  std::optional<Topology> topology = {};
  std::optional<TransformPlan> transform_plan = {};  ///< Unless the sources are sent as they are.
  std::vector<Schedule> schedules = {};              ///< The update's own, and then those of the plan's exchanges.
  std::optional<TransportSet> transports = {};
  std::unique_ptr<Device> device = {};
  std::optional<TransformRunner> transforms = {};
  std::optional<UpdateRunner> runner = {};
  int threads = 1;
  Footprint footprint = {};
  bool keeps_device_memory = true;
};

Connection::Connection(const ProcessGroup& group, std::vector<ShardSource*> sources, std::vector<Sink*> sinks,
                       const Options& options) try
    : state_(new State{group, Collective(control_of(group), options.timeout)}) {
  Collective& collective = state_->collective;
  std::vector<Schedule>& schedules = state_->schedules;
  std::string gpu;
  collective.run_all(terms_of(options), [&] {
    check(options);
    for (const Sink* sink : sinks) {
      if (sink != nullptr) sink->check_subset(options.only);
    }
    if (options.device) gpu = cuda::open_gpu(*options.device).facts().uuid;
  });

  state_->keeps_device_memory = options.keep_device_memory;
  Endpoints endpoints{std::move(sources), std::move(sinks)};
  const Topology& topology = state_->topology.emplace(bootstrap(collective, endpoints, gpu));
  const int threads = state_->threads = threads_for(options.threads, topology.cores);
  std::optional<TransformPlan>& plan = state_->transform_plan;
  std::optional<ReplicaCheck> replica_check;
  std::optional<Planner> planner;
  ScheduleOptions sizes{.group_bytes = options.group_bytes,
                        .digest = options.digest,
                        .delta = options.delta,
                        .local_task_bytes = options.device ? kGpuTaskBytes : kCpuTaskBytes,
                        .relays = choose_relays(options, topology.gpus),
                        .frozen = options.frozen};
  const auto schedules_of = [&](int process) {
    std::vector<Schedule> all;
    all.push_back(make_schedule(*planner, process, sizes));
    if (!plan) return all;
    for (const Exchange& exchange : plan->exchanges)
      all.push_back(exchange.schedule(process, sizes, plan->workspace_number));
    return all;
  };
  collective.run_all("planning", [&] {
    check_frozen(options.frozen, topology.source);
    plan = plan_transforms(topology.source, topology.target, topology.placement, group.process(), options.only,
                           options.power_of_two_scales);
    const Subset& only = plan ? plan->only : options.only;
    sizes.bucket_bytes = choose_bucket_bytes(options, topology.target, topology.placement, topology.gpus);
    planner.emplace(plan ? plan->layout : topology.source, topology.target, topology.placement, only);
    schedules = schedules_of(group.process());
    if (options.compare_replicas) replica_check.emplace(planner->source(), schedules.front().sources, only);
  });

  TransportSet::Needs needs{topology.epoch, topology.placement.host, topology.gpus, threads, {}, schedules_of};
  for (const Schedule& schedule : schedules) needs.schedules.push_back(&schedule);
  const TransportSet& transports = state_->transports.emplace(collective, options, needs);
  planner.reset();
  collective.run_all("starting the emitter", [&] {
    const Channels& channels = transports.channels();
    Device& device = *(state_->device = make_device(options, schedules, threads));
    TransformRunner* transforms =
        plan ? &state_->transforms.emplace(*plan, std::span(schedules).subspan(1), channels, device, collective)
             : nullptr;
    const UpdateRunner& runner = state_->runner.emplace(schedules.front(), std::move(endpoints), channels, device,
                                                        collective, std::move(replica_check), transforms);
    state_->footprint = transports.footprint() + device.footprint() + runner.footprint();
    for (const Schedule& schedule : schedules) state_->footprint.host += table_bytes(schedule);
  });
} catch (...) {
  rethrow_explained();
}

Connection::Connection(Connection&& other) noexcept = default;
Connection& Connection::operator=(Connection&& other) noexcept = default;
Connection::~Connection() = default;

Report Connection::update(Version version, Stream stream) try {
  const Clock::time_point start = Clock::now();
  Report report;
  const std::exception_ptr failure = failure_of([&] {
    state_->transports->before_update();
    const Seconds beforehand = Clock::now() - start;
    report = state_->runner->update(version, stream);
    report.prepare += beforehand;
  });
  state_->transports->after_update();
  if (!state_->keeps_device_memory) state_->runner->release_groups();
  if (failure) std::rethrow_exception(failure);
  report.threads = state_->threads;
  report.working_bytes = state_->footprint.host;
  report.device_bytes = state_->footprint.gpu;
  return report;
} catch (...) {
  rethrow_explained();
}

Audit Connection::audit(Stream stream) try { return state_->runner->audit(stream); } catch (...) {
  rethrow_explained();
}

std::vector<std::string> Connection::warnings() const { return state_->transports->warnings(); }

std::set<std::string> Connection::transports() const { return state_->transports->names(); }

}  // namespace reshard
