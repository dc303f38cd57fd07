#pragma once

#include "backends/transports/delta/delta_transport.h"
#include "interface/transport_factory.h"

namespace reshard {

class DeltaFactory final : public TransportFactory {
 public:
  using TransportFactory::TransportFactory;

  [[nodiscard]] std::string_view name() const override { return "deltas"; }
  [[nodiscard]] bool reaches(int /*peer*/) const override { return true; }
  [[nodiscard]] bool wraps(const Transport& /*earlier*/) const override { return true; }

  [[nodiscard]] OpenedTransport open(std::span<const int> /*peers*/, std::span<const std::string> /*offers*/) override {
    const auto deltas =
        std::make_shared<DeltaTransport>(context_.passes, context_.channels.transport_to, context_.control);
    return {.transport = deltas, .host_bytes = deltas->host_bytes()};
  }
};

}  // namespace reshard
