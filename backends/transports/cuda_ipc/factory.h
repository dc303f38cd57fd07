#pragma once

#include "backends/transports/cuda_ipc/ipc_transport.h"
#include "interface/transport_factory.h"

namespace reshard::cuda {

/// Deltas are made in host memory, so then GPUs have no way of their own.
[[nodiscard]] inline TransportChoice choice_between_gpus(const Options& options) {
  return options.delta ? TransportChoice::network : options.transport;
}

/// What the options would have between the GPUs of two processes.
enum class GpuLink { none, ipc, nccl };
[[nodiscard]] GpuLink link_between(const TransportContext& context, int a, int b);

/// This process's ring, with room for its outgoing buckets, and not yet allocated.
[[nodiscard]] std::unique_ptr<Ring> make_ring(const TransportContext& context);

class IpcFactory final : public TransportFactory {
 public:
  /// `ring` is null if this process has no GPU.
  IpcFactory(TransportContext& context, Ring* ring) : TransportFactory(context), ring_(ring) {}

  [[nodiscard]] std::string_view name() const override { return "CUDA IPC"; }
  [[nodiscard]] bool reaches(int peer) const override;
  [[nodiscard]] std::string offer(std::span<const int> peers) override;
  [[nodiscard]] OpenedTransport open(std::span<const int> peers, std::span<const std::string> offers) override;

 private:
  Ring* ring_;
  std::shared_ptr<IpcTransport> transport_;
};

}  // namespace reshard::cuda
