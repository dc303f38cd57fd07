#pragma once

#include "backends/transports/shm/shm_transport.h"
#include "interface/transport_factory.h"

namespace reshard::shm {

/// It puts the host's ring in its own segment, so it comes before any factory that asks for that ring.
class ShmFactory final : public TransportFactory {
 public:
  using TransportFactory::TransportFactory;

  [[nodiscard]] std::string_view name() const override { return "shared memory"; }

  [[nodiscard]] bool reaches(int peer) const override {
    return context_.options.transport != TransportChoice::network &&
           context_.hosts[peer] == context_.hosts[context_.control.process()];
  }

  [[nodiscard]] std::string offer(std::span<const int> peers) override {
    if (peers.empty()) return {};
    transport_ = std::make_shared<ShmTransport>(context_.control.process(), context_.control.processes(),
                                                context_.channels.slots * context_.slot_bytes().outgoing);
    context_.host_ring = {transport_->ring(), transport_};
    return transport_->address();
  }

  [[nodiscard]] OpenedTransport open(std::span<const int> peers, std::span<const std::string> offers) override {
    if (transport_) transport_->join(peers, offers, after(context_.options.timeout));
    return {transport_};
  }

 private:
  std::shared_ptr<ShmTransport> transport_;
};

}  // namespace reshard::shm
