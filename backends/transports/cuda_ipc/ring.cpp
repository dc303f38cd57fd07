#include "backends/transports/cuda_ipc/ring.h"

#include <mutex>
#include <random>

#include "backends/transports/cuda_ipc/ipc_lease.h"
#include "interface/layout/geometry.h"
#include "interface/support/json.h"

namespace reshard::cuda {
namespace {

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

Ring::Ring(const Gpu& gpu, int process, std::size_t bytes, std::vector<int> readers)
    : gpu_(gpu), process_(process), bytes_(round_up(bytes, kGranule)), readers_(std::move(readers)) {}

std::string Ring::allocate() {
  own_ = gpu_.allocate(bytes_);
  if (readers_.empty() || bytes_ == 0) return {};
  std::random_device random;
  name_ = fmt::format("{:08x}{:08x}{:08x}", random(), random(), random());
  for (const int reader : readers_) leases_.push_back(lease_of(name_, reader));
  LocalRings::all().add(name_, {&gpu_, own_});
  Json ring_handle{{"name", name_}, {"bytes", bytes_}};
  try {
    ring_handle["handle"] = gpu_.export_memory(own_);
  } catch (const SystemError& error) {
    ring_handle["failure"] = error.what();
  }
  return ring_handle.dump();
}

void Ring::open(int peer, const std::string& ring_handle) {
  reading_json([&] {
    const Json fields = parse_json(ring_handle);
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
    peers_.emplace(peer, std::move(opened));
  });
}

void Ring::release(Deadline deadline) noexcept {
  peers_.clear();
  LocalRings::all().remove(name_);
  drop_when_unleased(std::exchange(own_, {}).owner, std::exchange(leases_, {}), deadline);
}

}  // namespace reshard::cuda
