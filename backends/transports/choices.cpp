#include "backends/transports/choices.h"

#include <algorithm>
#include <array>

#include "backends/transports/cuda_ipc/factory.h"
#include "interface/support/fail.h"
#include "resharder/plan/schedule.h"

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

bool is_one_host(const RankPlacement& placement) {
  return std::ranges::count(placement.host, placement.host.front()) == std::ssize(placement.host);
}

std::int64_t usual_gpu_bucket_bytes(const Options& options, const RankPlacement& placement,
                                    std::span<const std::string> gpus) {
  const bool is_bounced =
      cuda::choice_between_gpus(options) == TransportChoice::network || std::ranges::any_of(gpus, &std::string::empty);
  const bool is_ipc = is_one_host(placement) && options.transport != TransportChoice::nccl;
  const std::int64_t best = is_bounced ? kHostBounceBucketBytes : is_ipc ? kIpcBucketBytes : kNcclBucketBytes;
  // Eight slots of one bucket each, or with NCCL at least five of three.
  const std::int64_t affordable = options.device_bytes / (is_ipc ? 8 : 16) - static_cast<std::int64_t>(kHeaderBytes);
  return std::clamp(affordable, kMinBucketBytes, best);
}

}  // namespace

std::string_view name_of(TransportChoice choice) {
  return std::array{"automatic", "shared memory", "network", "nccl"}.at(static_cast<std::size_t>(choice));
}

void check_transport_options(const Options& options) {
  if (options.device_bytes < static_cast<std::int64_t>(cuda::Ring::kGranule)) {
    fail("the GPU memory for buckets must be at least {} bytes, not {}", cuda::Ring::kGranule, options.device_bytes);
  }
  if (options.delta && !options.digest)
    fail("deltas need the digest, which is what shows that they had the right base");
  if (options.delta && options.transport == TransportChoice::nccl)
    fail("deltas go through host memory, and not by NCCL");
  if (options.transport == TransportChoice::nccl && !options.device) fail("NCCL was asked for, but no GPU");
}

std::int64_t choose_bucket_bytes(const Options& options, const Layout& target, const RankPlacement& placement,
                                 std::span<const std::string> gpus) {
  if (options.transport == TransportChoice::shared_memory && !is_one_host(placement)) {
    const auto other = std::ranges::find_if(placement.host, [&](int host) { return host != placement.host.front(); });
    fail("shared memory was asked for, but processes 0 and {} differ in host, network namespace or user",
         other - placement.host.begin());
  }
  const bool networked = options.transport == TransportChoice::network || !is_one_host(placement);
  std::int64_t usual = !networked ? kSharedMemoryBucketBytes : options.delta ? kDeltaBucketBytes : kNetworkBucketBytes;
  const std::int64_t most = std::ranges::max(bytes_by_rank(target));
  while (usual < kMaxGrownBucketBytes && most / usual > kBucketsPerRank) usual *= 2;
  if (!std::ranges::all_of(gpus, &std::string::empty)) usual = usual_gpu_bucket_bytes(options, placement, gpus);
  const std::int64_t bytes = options.bucket_bytes.value_or(usual);
  if (bytes < kMinBucketBytes || bytes > kMaxBucketBytes) {
    fail("the bucket size must be from {} to {} bytes, not {}", kMinBucketBytes, kMaxBucketBytes, bytes);
  }
  return bytes;
}

/// Of two processes on one GPU, only the trainer sends by NCCL. So the engine passes buckets on where that is not
/// needed.
Relays choose_relays(const Options& options, std::vector<std::string> gpus) {
  std::erase(gpus, "");
  std::ranges::sort(gpus);
  const TransportChoice choice = cuda::choice_between_gpus(options);
  if (std::ranges::adjacent_find(gpus) == gpus.end() || choice == TransportChoice::network) return Relays::anywhere;
  return choice == TransportChoice::nccl ? Relays::nowhere : Relays::within_hosts;
}

}  // namespace reshard
