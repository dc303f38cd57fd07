#include "backends/transports/cuda_ipc/ring.h"

#include <algorithm>
#include <mutex>
#include <thread>

#include "backends/transports/shm/fd_channel.h"
#include "interface/layout/geometry.h"
#include "interface/support/json.h"

namespace reshard::cuda {
namespace {

// Two processes on one GPU take turns at it, and each turn should find several buckets to work on.
constexpr std::size_t kMaxGpuSlots = 8;

/// The rings of this process, by name. CUDA IPC is for other processes only, and two ends may well share one.
struct LocalRings {
  std::mutex mutex;
  std::map<std::string, const Ring*> by_name;
};

LocalRings& local_rings() {
  static auto& rings = *new LocalRings;
  return rings;
}

// Freeing memory that another process still has open through CUDA IPC is undefined, and processes close their
// connections when they please. So each reader holds a lease, and a ring is freed only when none is left.
// A lease is the name of an abstract socket: it takes no messages, and ends with its process however that dies.
std::string lease_of(const std::string& ring, int reader) { return fmt::format("{}-{}", ring, reader); }

/// Drops `memory` once nobody holds any of `leases`. If that is not so by `deadline`, a thread goes on waiting.
void drop_when_unleased(std::shared_ptr<void> memory, std::vector<std::string> leases, Deadline deadline) noexcept {
  if (wait_until(deadline, [&] { return std::ranges::none_of(leases, shm::is_bound); })) return;
  // Owned by no scope, so that it is kept for good if there can be no thread.
  auto* kept = new (std::nothrow) std::shared_ptr<void>(std::move(memory));
  try {
    std::thread([kept, leases = std::move(leases)] {
      while (std::ranges::any_of(leases, shm::is_bound)) std::this_thread::sleep_for(std::chrono::milliseconds(20));
      delete kept;
    }).detach();
  } catch (const std::exception&) {
  }
}

}  // namespace

Ring::Ring(const Gpu& gpu, int process, std::vector<int> readers, std::size_t slot_bytes, std::size_t buckets)
    : gpu_(gpu), process_(process), readers_(std::move(readers)), outgoing_(reserve(slot_bytes, buckets)) {}

Ring::Stretch Ring::reserve(std::size_t slot_bytes, std::size_t buckets) {
  slots_ = std::clamp(buckets, slots_, kMaxGpuSlots);
  return {std::exchange(all_slot_bytes_, all_slot_bytes_ + slot_bytes), slot_bytes};
}

std::string Ring::allocate(std::size_t most_bytes) {
  const std::size_t affordable = most_bytes / kGranule * kGranule / std::max<std::size_t>(all_slot_bytes_, 1);
  if (affordable == 0) {
    fail("buckets may take {} bytes of GPU memory, but need at least {}; allow more, or make them smaller", most_bytes,
         round_up(all_slot_bytes_, kGranule));
  }
  slots_ = std::min(slots_, affordable);
  own_ = gpu_.allocate(round_up(slots_ * all_slot_bytes_, kGranule));
  if (readers_.empty() || own_.bytes.empty()) return {};
  name_ = shm::make_socket_name();
  for (const int reader : readers_) leases_.push_back(lease_of(name_, reader));
  Json ring_handle{{"name", name_}, {"bytes", own_.bytes.size()}};
  try {
    ring_handle["handle"] = gpu_.export_memory(own_);
  } catch (const SystemError& error) {
    ring_handle["failure"] = error.what();
  }
  const std::lock_guard lock(local_rings().mutex);
  local_rings().by_name[name_] = this;
  return ring_handle.dump();
}

void Ring::use_handles(std::vector<std::string> handles) {
  handles_ = std::move(handles);
  for (const auto& [peer, closed] : peers_) open(peer);
}

void Ring::open(int peer) {
  if (peers_.contains(peer) && !of(peer).empty()) return;
  reading_json([&] {
    const Json fields = parse_json(handles_.at(peer));
    const auto name = fields.at("name").get<std::string>();
    LocalRings& local = local_rings();
    if (const std::lock_guard lock(local.mutex); local.by_name.contains(name)) {
      const Ring& ring = *local.by_name.at(name);
      if (&ring.gpu_ != &gpu_) fail<SystemError>("CUDA IPC does not join two GPUs of one process");
      peers_[peer].memory = ring.own_;
      return;
    }
    if (fields.contains("failure")) fail<SystemError>("{}", fields.at("failure").get<std::string>());
    Opened opened{shm::bind_socket(lease_of(name, process_)), {}};
    opened.memory = gpu_.import_memory(fields.at("handle").get<IpcHandle>(), fields.at("bytes").get<std::size_t>());
    const ConstMemory bytes = opened.memory.bytes;
    if (const Region region = gpu_.region_of(bytes.data());
        region.end > region.begin && !region.holds(bytes.data(), bytes.size())) {
      fail<SystemError>("the memory that was opened has {} bytes, and not {}", region.end - region.begin, bytes.size());
    }
    peers_[peer] = std::move(opened);
  });
}

void Ring::release(Deadline deadline) noexcept {
  for (auto& [peer, opened] : peers_) {
    opened.memory = {};
    opened.lease = Descriptor();
  }
  if (const std::lock_guard lock(local_rings().mutex); !name_.empty()) local_rings().by_name.erase(name_);
  drop_when_unleased(std::exchange(own_, {}).owner, std::exchange(leases_, {}), deadline);
}

}  // namespace reshard::cuda
