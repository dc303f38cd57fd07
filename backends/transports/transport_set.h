#pragma once

#include <set>

#include "interface/transport_factory.h"
#include "resharder/collective/collective.h"
#include "resharder/plan/schedule.h"

namespace reshard {
namespace cuda {
class Ring;
}

using TransportList = std::vector<std::unique_ptr<TransportFactory>>;

/// Collective. Every transport, in the order in which they are tried. `gpu_ring` is null in a process with no GPU.
[[nodiscard]] TransportList list_transports(TransportContext& context, cuda::Ring* gpu_ring);

/// One process's rings, and a transport to each of its peers.
class TransportSet {
 public:
  struct Needs {
    std::uint64_t epoch = 0;
    std::span<const int> hosts;  ///< These two are as in a TransportContext.
    std::span<const std::string> gpus;
    int threads = 1;
    /// All that will run over the transports. They must outlive the set.
    std::vector<const Schedule*> schedules;
    /// Those of another process, in the same order. It is needed only if processes share a GPU.
    std::function<std::vector<Schedule>(int process)> schedules_of = {};
  };

  /// Collective.
  TransportSet(Collective& collective, const Options& options, const Needs& needs,
               const std::function<TransportList(TransportContext&, cuda::Ring*)>& list = list_transports);
  ~TransportSet();

  [[nodiscard]] const Channels& channels() const { return channels_; }
  /// The memory that this process sets aside for buckets.
  [[nodiscard]] Footprint footprint() const { return footprint_; }
  /// These two are as a Connection's.
  [[nodiscard]] const std::vector<std::string>& warnings() const { return warnings_; }
  [[nodiscard]] const std::set<std::string>& names() const { return names_; }

  /// Around each update. Unless the options keep the ring on the GPU, the first makes it, collectively, and the second
  /// frees it.
  void before_update();
  void after_update() noexcept;

 private:
  void allocate_gpu_rings();
  void open(TransportFactory& factory, const std::set<int>& all_peers);

  Collective& collective_;
  std::int64_t most_gpu_bytes_;
  bool renews_gpu_rings_ = false;
  std::unique_ptr<cuda::Ring> gpu_ring_;
  Allocation host_ring_;
  Channels channels_;  ///< The transports must end before the rings.
  Footprint footprint_;
  std::vector<std::string> warnings_;
  std::set<std::string> names_;
};

}  // namespace reshard
