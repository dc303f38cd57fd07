#include "api/connect/data_plane.h"

#include <algorithm>

#include "api/connect/shared_memory.h"
#include "interface/support/fail.h"

namespace reshard {
namespace {

// On one host a bucket should still be in the cache when it is read. Between hosts, it should be long
// enough to hide the latency of a message.
constexpr std::int64_t kSharedMemoryBucketBytes = std::int64_t{256} << 10;
constexpr std::int64_t kNetworkBucketBytes = std::int64_t{1} << 20;
// A delta is a small part of its bucket, so there the cost of a message counts for more.
constexpr std::int64_t kDeltaBucketBytes = std::int64_t{4} << 20;
// Each bucket has an entry in the tables, so those of a very large model grow until there are about this many.
constexpr std::int64_t kBucketsPerRank = 1 << 15;
constexpr std::int64_t kMaxGrownBucketBytes = std::int64_t{4} << 20;

// A GPU needs tens of megabytes to hide a launch. Where some buckets pass through host memory they are shorter, so that
// the steps overlap and little is pinned.
constexpr std::int64_t kIpcBucketBytes = std::int64_t{64} << 20;
constexpr std::int64_t kNcclBucketBytes = std::int64_t{32} << 20;
constexpr std::int64_t kHostBounceBucketBytes = std::int64_t{4} << 20;

// Peers close a ring as soon as an update is over, so this is reached only after a failure.
constexpr Seconds kReleaseTimeout{2};

constexpr std::size_t kRingBudgetBytes = std::size_t{16} << 20;
constexpr int kMinSlots = 2;
constexpr int kSlotsPerThread = 8;

bool is_one_host(const RankPlacement& placement) {
  return std::ranges::count(placement.host, placement.host.front()) == std::ssize(placement.host);
}

bool has_any_gpu(std::span<const std::string> gpus) { return !std::ranges::all_of(gpus, &std::string::empty); }

std::int64_t usual_gpu_bucket_bytes(const Options& options, const RankPlacement& placement,
                                    std::span<const std::string> gpus) {
  const bool is_staged =
      choice_between_gpus(options) == TransportChoice::network || std::ranges::any_of(gpus, &std::string::empty);
  const bool is_ipc = is_one_host(placement) && options.transport != TransportChoice::nccl;
  const std::int64_t best = is_staged ? kHostBounceBucketBytes : is_ipc ? kIpcBucketBytes : kNcclBucketBytes;
  // Eight slots of one bucket each, or with NCCL at least five of three.
  const std::int64_t affordable = options.device_bytes / (is_ipc ? 8 : 16) - static_cast<std::int64_t>(kHeaderBytes);
  return std::clamp(affordable, kMinBucketBytes, best);
}

}  // namespace

std::int64_t choose_bucket_bytes(const Options& options, const Layout& target, const RankPlacement& placement,
                                 std::span<const std::string> gpus) {
  if (options.transport == TransportChoice::shared_memory && !is_one_host(placement)) {
    const auto stranger =
        std::ranges::find_if(placement.host, [&](int host) { return host != placement.host.front(); });
    fail("shared memory was asked for, but processes 0 and {} differ in host, network namespace or user",
         stranger - placement.host.begin());
  }
  const bool networked = options.transport == TransportChoice::network || !is_one_host(placement);
  std::int64_t usual = !networked ? kSharedMemoryBucketBytes : options.delta ? kDeltaBucketBytes : kNetworkBucketBytes;
  const std::int64_t most = std::ranges::max(bytes_by_rank(target));
  while (usual < kMaxGrownBucketBytes && most / usual > kBucketsPerRank) usual *= 2;
  if (has_any_gpu(gpus)) usual = usual_gpu_bucket_bytes(options, placement, gpus);
  const std::int64_t bytes = options.bucket_bytes.value_or(usual);
  if (bytes < kMinBucketBytes || bytes > kMaxBucketBytes) {
    fail("the bucket size must be from {} to {} bytes, not {}", kMinBucketBytes, kMaxBucketBytes, bytes);
  }
  return bytes;
}

DataPlane::DataPlane(Collective& collective, const Topology& topology, const Schedule& schedule, const Options& options,
                     int threads, const ScheduleOf& schedule_of)
    : keeps_gpu_ring_(options.keep_device_memory) {
  const std::size_t largest = std::max({slot_bytes(schedule.outgoing), slot_bytes(schedule.incoming), kHeaderBytes});
  const auto affordable = static_cast<int>(kRingBudgetBytes / largest);
  channels_ = {topology.epoch,
               std::max(kMinSlots, std::min({affordable, kSlotsPerThread * threads, kMaxSlots})),
               {},
               std::vector<Transport*>(collective.control().processes()),
               &collective.control()};
  if (!has_any_gpu(topology.gpus)) {
    open_host_transports(collective, topology.placement, schedule, options);
    return;
  }

  gpu_plane_.emplace(collective, topology, schedule, schedule_of, options,
                     options.device ? &cuda::open_gpu(*options.device) : nullptr);
  if (options.device) channels_.slots = gpu_plane_->slots();
  open_host_transports(collective, topology.placement, schedule, options);
  collective.run_all("pinning the ring", [&] { gpu_plane_->route_over_gpu(channels_); });
  after_update();
}

void DataPlane::open_host_transports(Collective& collective, const RankPlacement& placement, const Schedule& schedule,
                                     const Options& options) {
  ControlPlane& control = collective.control();
  std::vector<int> near;
  std::vector<int> far;
  for (const int peer : peers_of(schedule)) {
    if (gpu_plane_ && gpu_plane_->transport_to(peer) != nullptr) {
      transports_.insert(gpu_plane_->use_ipc(peer) ? "CUDA IPC" : "NCCL");
      continue;
    }
    const bool is_near =
        options.transport != TransportChoice::network && placement.host[peer] == placement.host[control.process()];
    (is_near ? near : far).push_back(peer);
    transports_.insert(is_near ? "shared memory" : "network");
  }
  if (!schedule.local.empty() && !schedule.sources.ranks().empty()) transports_.insert("direct copies");
  const std::size_t ring_bytes = near.empty() && far.empty() ? 0 : channels_.slots * slot_bytes(schedule.outgoing);
  const std::size_t incoming = slot_bytes(schedule.incoming);
  host_bytes_ = static_cast<std::int64_t>(ring_bytes + (far.empty() ? 0 : channels_.slots * incoming));

  const std::shared_ptr<shm::ShmTransport> shared = share_memory(collective, near, ring_bytes);
  collective.run_all("opening the network", [&] {
    if (shared) {
      channels_.ring = shared->ring();
      ring_ = shared_memory_ = shared;
    } else {
      const auto memory = std::make_shared<Mapping>(Mapping::anonymous(ring_bytes));
      channels_.ring = memory->bytes();
      ring_ = memory;
    }
    if (!far.empty()) network_ = control.open_network({channels_.slots, incoming, ring_, far});
    for (const int peer : near) channels_.transports[peer] = shared_memory_.get();
    for (const int peer : far) channels_.transports[peer] = network_.get();
    if (!options.delta) return;
    host_bytes_ += deltas_.emplace(schedule, channels_.transports, control).host_bytes();
    channels_.deltas = &*deltas_;
    std::ranges::fill(channels_.transports, channels_.deltas);
  });
}

Footprint DataPlane::footprint() const {
  return Footprint{host_bytes_, 0} + (gpu_plane_ ? gpu_plane_->footprint() : Footprint());
}

std::vector<std::string> DataPlane::warnings() const {
  return gpu_plane_ ? gpu_plane_->warnings() : std::vector<std::string>();
}

void DataPlane::before_update() {
  if (gpu_plane_ && !keeps_gpu_ring_) gpu_plane_->renew(channels_);
}

void DataPlane::after_update() noexcept {
  if (gpu_plane_ && !keeps_gpu_ring_) gpu_plane_->release(after(kReleaseTimeout));
}

}  // namespace reshard
