#pragma once

#include "backends/transports/host_bounce/host_bounce_transport.h"
#include "interface/transport_factory.h"

namespace reshard::cuda {

class HostBounceFactory final : public TransportFactory {
 public:
  using TransportFactory::TransportFactory;

  [[nodiscard]] std::string_view name() const override { return "host memory"; }
  [[nodiscard]] bool reaches(int /*peer*/) const override { return context_.options.device.has_value(); }
  [[nodiscard]] bool wraps(const Transport& earlier) const override { return !earlier.takes_gpu_memory(); }

  [[nodiscard]] OpenedTransport open(std::span<const int> peers, std::span<const std::string> /*offers*/) override {
    if (peers.empty()) return {};
    const Channels& channels = context_.channels;
    const std::size_t incoming = context_.slot_bytes().incoming;
    return {.transport =
                std::make_shared<HostBounceTransport>(open_gpu(context_.options.device.value()), channels.transport_to,
                                                      context_.get_host_ring().bytes, channels.slots, incoming),
            .host_bytes = channels.slots * incoming};
  }
};

}  // namespace reshard::cuda
