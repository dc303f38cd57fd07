#pragma once

#include <cstdint>
#include <memory>
#include <set>
#include <string>

#include <reshard/options.h>

#include "api/connect/bootstrap.h"
#include "api/connect/gpu_plane.h"
#include "backends/transports/delta/delta_transport.h"
#include "resharder/update/emitter.h"

namespace reshard {

/// The bucket size to plan with. It is the same on every process. `gpus` are as in a Topology.
/// Throws InputError if the options are out of range, or ask for a transport that cannot be had.
[[nodiscard]] std::int64_t choose_bucket_bytes(const Options& options, const Layout& target,
                                               const RankPlacement& placement, std::span<const std::string> gpus = {});

/// One process's ring, and a transport to each of its peers.
class DataPlane {
 public:
  /// Collective. `schedule_of` is needed only if some process has a GPU.
  DataPlane(Collective& collective, const Topology& topology, const Schedule& schedule, const Options& options,
            int threads, const ScheduleOf& schedule_of = {});

  [[nodiscard]] const Channels& channels() const { return channels_; }
  /// The memory that this process sets aside for buckets.
  [[nodiscard]] Footprint footprint() const;
  [[nodiscard]] std::vector<std::string> warnings() const;
  [[nodiscard]] const std::set<std::string>& transports() const { return transports_; }

  /// Around each update. Unless the options keep the ring on the GPU, the first makes it, collectively, and the second
  /// frees it.
  void before_update();
  void after_update() noexcept;

 private:
  void open_host_transports(Collective& collective, const RankPlacement& placement, const Schedule& schedule,
                            const Options& options);

  std::shared_ptr<const void> ring_;
  std::shared_ptr<Transport> shared_memory_;
  std::unique_ptr<Transport> network_;
  std::optional<DeltaTransport> deltas_;
  std::optional<GpuPlane> gpu_plane_;
  bool keeps_gpu_ring_;
  Channels channels_;
  std::set<std::string> transports_;  ///< The names of those in use.
  std::int64_t host_bytes_ = 0;
};

}  // namespace reshard
