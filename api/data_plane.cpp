#include "api/data_plane.h"

#include <algorithm>
#include <set>

#include "backends/shm/shm_transport.h"
#include "interface/fail.h"

namespace reshard {
namespace {

// On one host a bucket should still be in the cache when it is read. Between hosts, it should be long
// enough to hide the latency of a message.
constexpr std::int64_t kSharedMemoryBucketBytes = std::int64_t{256} << 10;
constexpr std::int64_t kNetworkBucketBytes = std::int64_t{1} << 20;
// Each bucket has an entry in the tables, so those of a very large model grow until there are about this many.
constexpr std::int64_t kBucketsPerRank = 1 << 15;
constexpr std::int64_t kMaxGrownBucketBytes = std::int64_t{4} << 20;

constexpr std::size_t kRingBudgetBytes = std::size_t{16} << 20;
constexpr int kMinSlots = 2;
constexpr int kSlotsPerThread = 8;

bool is_one_host(const Hosting& hosting) {
  return std::ranges::count(hosting.host, hosting.host.front()) == std::ssize(hosting.host);
}

std::set<int> peers_of(const Schedule& schedule) {
  std::set<int> peers;
  for (const Bucket& bucket : schedule.incoming) peers.insert(bucket.path.sender);
  for (const Bucket& bucket : schedule.outgoing) peers.insert(bucket.path.readers.begin(), bucket.path.readers.end());
  return peers;
}

}  // namespace

std::int64_t choose_bucket_bytes(const Options& options, const Layout& target, const Hosting& hosting) {
  if (options.transport == TransportChoice::shared_memory && !is_one_host(hosting)) {
    const auto stranger = std::ranges::find_if(hosting.host, [&](int host) { return host != hosting.host.front(); });
    fail("shared memory was asked for, but processes 0 and {} differ in host, network namespace or user",
         stranger - hosting.host.begin());
  }
  const bool networked = options.transport == TransportChoice::network || !is_one_host(hosting);
  std::int64_t usual = networked ? kNetworkBucketBytes : kSharedMemoryBucketBytes;
  const std::int64_t most = std::ranges::max(bytes_by_rank(target));
  while (usual < kMaxGrownBucketBytes && most / usual > kBucketsPerRank) usual *= 2;
  const std::int64_t bytes = options.bucket_bytes.value_or(usual);
  if (bytes < kMinBucketBytes || bytes > kMaxBucketBytes) {
    fail("the bucket size must be from {} to {} bytes, not {}", kMinBucketBytes, kMaxBucketBytes, bytes);
  }
  return bytes;
}

DataPlane::DataPlane(Agreement& agreement, const Roster& roster, const Schedule& schedule, TransportChoice choice,
                     int threads) {
  ControlPlane& control = agreement.control();
  const std::vector<int>& host = roster.hosting.host;
  std::vector<int> near;
  std::vector<int> far;
  for (const int peer : peers_of(schedule)) {
    (choice != TransportChoice::network && host[peer] == host[control.process()] ? near : far).push_back(peer);
  }

  const std::size_t outgoing = slot_bytes(schedule.outgoing);
  const std::size_t incoming = slot_bytes(schedule.incoming);
  const auto affordable = static_cast<int>(kRingBudgetBytes / std::max({outgoing, incoming, sizeof(BucketHeader)}));
  const int slots = std::max(kMinSlots, std::min({affordable, kSlotsPerThread * threads, kMaxSlots}));
  wiring_ = {roster.epoch, slots, {}, std::vector<Transport*>(control.processes()), &control};
  bytes_ = static_cast<std::int64_t>(slots * (outgoing + (far.empty() ? 0 : incoming)));

  std::shared_ptr<shm::ShmTransport> shared;
  agreement.together("making the ring", [&] {
    if (near.empty()) {
      const auto memory = std::make_shared<Mapping>(Mapping::anonymous(slots * outgoing));
      wiring_.ring = memory->bytes();
      ring_ = memory;
    } else {
      shared = std::make_shared<shm::ShmTransport>(control.process(), control.processes(), slots * outgoing);
      wiring_.ring = shared->ring();
      ring_ = shared_memory_ = shared;
    }
    if (!far.empty()) network_ = control.open_network({slots, incoming, ring_});
  });

  const std::vector<std::string> addresses = agreement.gather("sharing the rings", shared ? shared->address() : "");
  const Deadline deadline = agreement.deadline();
  const auto join = [&] {
    if (shared) shared->join(near, addresses, deadline);
  };
  agreement.settle("opening the rings", Agreement::failure_of(join), deadline);
  for (const int peer : near) wiring_.transports[peer] = shared_memory_.get();
  for (const int peer : far) wiring_.transports[peer] = network_.get();
}

}  // namespace reshard
