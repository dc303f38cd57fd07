#pragma once

#include "interface/transport_factory.h"

namespace reshard {

/// The process group's own transport, from mpi/ or tcp/. Only the group has the communicator or the sockets for it.
class NetworkFactory final : public TransportFactory {
 public:
  using TransportFactory::TransportFactory;

  [[nodiscard]] std::string_view name() const override { return "network"; }
  [[nodiscard]] bool reaches(int /*peer*/) const override { return true; }

  [[nodiscard]] OpenedTransport open(std::span<const int> peers, std::span<const std::string> /*offers*/) override {
    if (peers.empty()) return {};
    const NetworkNeeds needs{context_.channels.slots,
                             context_.slot_bytes().incoming,
                             context_.get_host_ring().owner,
                             {peers.begin(), peers.end()}};
    return {.transport = context_.control.open_network(needs), .host_bytes = needs.slots * needs.incoming_bytes};
  }
};

}  // namespace reshard
