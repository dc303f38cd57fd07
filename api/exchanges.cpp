#include "api/exchanges.h"

#include <algorithm>

namespace reshard {
namespace {

// Several fit in the least ring that a GPU can have.
constexpr std::int64_t kMostExchangedAtOnce = 256 << 10;

/// So little is not worth a second NCCL communicator, whose buffers would take far more of the GPU's memory.
TransportChoice without_nccl(TransportChoice choice, const Topology& topology, bool on_gpus) {
  const std::vector<int>& hosts = topology.placement.host;
  if (on_gpus && std::ranges::count(hosts, hosts.front()) < std::ssize(hosts)) return TransportChoice::network;
  return choice == TransportChoice::nccl ? TransportChoice::automatic : choice;
}

}  // namespace

void connect_exchanges(transforms::Pipeline& pipeline, const ProcessGroup& group, const Options& options,
                       const Topology& topology) {
  const bool trainer_has_gpus = std::ranges::any_of(topology.placement.source_process,
                                                    [&](int process) { return !topology.gpus[process].empty(); });
  pipeline.connect([&](const Endpoints& endpoints, const Subset& only, bool from_origins) {
    const bool on_gpus = from_origins && trainer_has_gpus;
    const auto exchange = std::make_shared<Connection>(
        group, endpoints.sources, endpoints.sinks,
        Options{.bucket_bytes = std::min(options.bucket_bytes.value_or(kMostExchangedAtOnce), kMostExchangedAtOnce),
                .transport = without_nccl(options.transport, topology, on_gpus),
                .threads = 1,
                .timeout = options.timeout,
                .only = only,
                .digest = options.digest,
                .device = on_gpus && !endpoints.sources.empty() ? options.device : std::nullopt,
                .device_bytes = 8 * kMostExchangedAtOnce,
                .keep_device_memory = options.keep_device_memory});
    return [exchange](Version version, Stream stream) {
      const Report report = exchange->update(version, stream);
      return transforms::ExchangeStats{
          report.bytes_sent, report.bytes_received, {report.working_bytes, report.device_bytes}};
    };
  });
}

}  // namespace reshard
