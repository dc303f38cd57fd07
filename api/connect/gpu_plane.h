#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "api/connect/bootstrap.h"
#include "api/connect/gpu_map.h"
#include "backends/transports/cuda_ipc/ipc_transport.h"
#include "backends/transports/host_bounce/host_bounce_transport.h"

namespace reshard {

/// The schedule of any process.
using ScheduleOf = std::function<Schedule(int process)>;

/// Deltas are made in host memory, so then GPUs have no way of their own.
[[nodiscard]] inline TransportChoice choice_between_gpus(const Options& options) {
  return options.delta ? TransportChoice::network : options.transport;
}

/// The part of a data plane that is on a GPU: the ring there, and the transports between GPUs. Each way is tried when
/// connecting, and host memory is the way of last resort. A process with no GPU only takes part in the collectives.
class GpuPlane {
 public:
  /// Collective. `gpu` may be null.
  GpuPlane(Collective& collective, const Topology& topology, const Schedule& schedule, const ScheduleOf& schedule_of,
           const Options& options, const cuda::Gpu* gpu);

  /// Null if buckets go through host memory.
  [[nodiscard]] Transport* transport_to(int peer) const;
  [[nodiscard]] bool use_ipc(int peer) const;
  [[nodiscard]] int slots() const { return plan_.slots; }
  /// Given the channels of the host transports, makes them those of the GPU.
  void route_over_gpu(Channels& channels);

  /// Frees the ring, and collectively makes it anew.
  void release(Deadline deadline) noexcept;
  void renew(Channels& channels);

  [[nodiscard]] Footprint footprint() const;
  [[nodiscard]] const std::vector<std::string>& warnings() const { return warnings_; }

 private:
  void elect();
  void make_ring(const ScheduleOf& schedule_of, std::int64_t most_bytes);
  /// Returns the communicator, if this process is in one that works.
  [[nodiscard]] std::unique_ptr<cuda::Communicator> try_links();
  [[nodiscard]] std::unique_ptr<cuda::Communicator> join(const cuda::nccl::Id& id) const;
  void try_transfers(cuda::Communicator& communicator) const;
  void await(std::string_view doing, const std::function<bool()>& is_done) const;
  void open_transports(std::unique_ptr<cuda::Communicator> communicator);
  void explain_detours(TransportChoice choice);

  [[nodiscard]] std::optional<int> proxy() const;
  /// The processes whose rings this one reads.
  [[nodiscard]] std::vector<int> exporters() const;
  [[nodiscard]] Memory outgoing_slots() const;

  Collective& collective_;
  const Schedule& schedule_;
  const cuda::Gpu* gpu_;
  int self_;
  std::vector<int> peers_;
  GpuMap map_;
  std::vector<Bucket> proxied_buckets_;
  std::map<int, std::string> denied_;  ///< Why there is no CUDA IPC with a near peer.
  std::vector<std::string> warnings_;

  cuda::NcclTransport::Plan plan_;
  std::optional<cuda::Ring> ring_;
  std::unique_ptr<cuda::IpcTransport> ipc_;
  std::unique_ptr<cuda::IpcTransport> relay_;  ///< To a proxied rank, or from its proxy.
  std::unique_ptr<cuda::NcclTransport> nccl_;
  std::unique_ptr<cuda::HostBounceTransport> host_bounce_;
};

}  // namespace reshard
