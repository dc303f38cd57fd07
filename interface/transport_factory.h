#pragma once

#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <reshard/options.h>

#include "interface/transport.h"

namespace reshard {

struct SlotBytes {
  std::size_t outgoing = 0;
  std::size_t incoming = 0;
};

/// What the factories of one process work from, while it connects.
struct TransportContext {
  const Options& options;
  ControlPlane& control;
  const Channels& channels;           ///< As far as the earlier factories have made them.
  std::span<const int> hosts;         ///< By process. Those that can share memory have the same.
  std::span<const std::string> gpus;  ///< By process: a UUID, or nothing.
  std::vector<const Pass*> passes;
  /// Those of another process, in the same order. It plans them anew.
  std::function<std::vector<Pass>(int process)> passes_of;
  /// Collective, for a factory that needs more than one offer. Returns the text of each process.
  std::function<std::vector<std::string>(std::string_view doing, std::string_view text)> all_gather;
  Allocation& host_ring;  ///< Nothing, until a factory asks for it or puts its own memory here.

  /// What a slot must hold, header included, of the buckets that no earlier transport takes from GPU to GPU.
  [[nodiscard]] SlotBytes slot_bytes() const;
  /// The host memory that those buckets are sent from.
  const Allocation& get_host_ring() const;
};

/// Peers that a transport does not reach after all, and why.
using Refusals = std::map<int, std::string>;

struct OpenedTransport {
  std::shared_ptr<Transport> transport = {};
  Refusals refusals = {};            ///< One end's holds for both. The later factories are then tried.
  bool are_refusals_mutual = false;  ///< Both ends know them already, so they need not be sent.
  std::size_t host_bytes = 0;        ///< That it has set aside, beyond the ring.
};

/// Makes one kind of transport. Every process tries the same factories in the same order, and calls offer() and open()
/// of each, even with no peers for it. What they throw fails the connection on every process.
class TransportFactory {
 public:
  explicit TransportFactory(TransportContext& context) : context_(context) {}
  virtual ~TransportFactory() = default;

  /// As in Connection::transports.
  [[nodiscard]] virtual std::string_view name() const = 0;
  /// Whether it should be tried between this process and `peer`, which must answer alike.
  [[nodiscard]] virtual bool reaches(int peer) const = 0;
  /// Whether it takes buckets on their way to and from an earlier transport. Otherwise it gets only peers with none.
  [[nodiscard]] virtual bool wraps(const Transport& /*earlier*/) const { return false; }

  /// What `peers` must know of this process, such as an address.
  [[nodiscard]] virtual std::string offer(std::span<const int> /*peers*/) { return {}; }
  /// `offers` are by process.
  [[nodiscard]] virtual OpenedTransport open(std::span<const int> peers, std::span<const std::string> offers) = 0;

 protected:
  TransportContext& context_;
};

}  // namespace reshard
