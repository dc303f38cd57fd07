#include "backends/transports/cuda_ipc/ring.h"

#include <algorithm>
#include <mutex>
#include <random>

#include "backends/transports/cuda_ipc/ipc_lease.h"
#include "interface/layout/geometry.h"
#include "interface/support/json.h"

namespace reshard::cuda {
namespace {

// Two processes on one GPU take turns at it, and each turn should find several buckets to work on.
constexpr std::size_t kMaxGpuSlots = 8;

/// The rings of this process, by name. CUDA IPC is for other processes only, and two ends may well share one.
class LocalRings {
 public:
  struct Entry {
    const Gpu* gpu = nullptr;
    Allocation memory;
  };

  static LocalRings& all() {
    static auto& rings = *new LocalRings;
    return rings;
  }

  void add(const std::string& name, Entry entry) {
    const std::lock_guard lock(mutex_);
    rings_[name] = std::move(entry);
  }

  void remove(const std::string& name) {
    const std::lock_guard lock(mutex_);
    rings_.erase(name);
  }

  std::optional<Entry> find(const std::string& name) {
    const std::lock_guard lock(mutex_);
    const auto found = rings_.find(name);
    return found == rings_.end() ? std::nullopt : std::optional(found->second);
  }

 private:
  std::mutex mutex_;
  std::map<std::string, Entry> rings_;
};

std::string lease_of(const std::string& ring, int reader) { return fmt::format("reshard-{}-{}", ring, reader); }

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
  std::random_device random;
  name_ = fmt::format("{:08x}{:08x}{:08x}", random(), random(), random());
  for (const int reader : readers_) leases_.push_back(lease_of(name_, reader));
  LocalRings::all().add(name_, {&gpu_, own_});
  Json ring_handle{{"name", name_}, {"bytes", own_.bytes.size()}};
  try {
    ring_handle["handle"] = gpu_.export_memory(own_);
  } catch (const SystemError& error) {
    ring_handle["failure"] = error.what();
  }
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
    if (const std::optional<LocalRings::Entry> local = LocalRings::all().find(name)) {
      if (local->gpu != &gpu_) fail<SystemError>("CUDA IPC does not join two GPUs of one process");
      peers_[peer].memory = local->memory;
      return;
    }
    if (fields.contains("failure")) fail<SystemError>("{}", fields.at("failure").get<std::string>());
    Opened opened{take_lease(lease_of(name, process_)), {}};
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
  LocalRings::all().remove(name_);
  drop_when_unleased(std::exchange(own_, {}).owner, std::exchange(leases_, {}), deadline);
}

}  // namespace reshard::cuda
