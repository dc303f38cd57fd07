#pragma once

#include <cstdint>
#include <memory>

#include <reshard/connection.h>

#include "api/rendezvous.h"
#include "resharder/emitter.h"

namespace reshard {

/// The bucket size to plan with. It is the same on every process.
/// Throws InputError if the options are out of range, or ask for a transport that cannot be had.
[[nodiscard]] std::int64_t choose_bucket_bytes(const Options& options, const Layout& target, const Hosting& hosting);

/// One process's ring, and a transport to each of its peers.
class DataPlane {
 public:
  /// Collective.
  DataPlane(Agreement& agreement, const Roster& roster, const Schedule& schedule, TransportChoice choice, int threads);

  [[nodiscard]] const Wiring& wiring() const { return wiring_; }
  /// The memory that this process set aside for buckets.
  [[nodiscard]] std::int64_t bytes() const { return bytes_; }

 private:
  std::shared_ptr<const void> ring_;
  std::shared_ptr<Transport> shared_memory_;
  std::unique_ptr<Transport> network_;
  Wiring wiring_;
  std::int64_t bytes_ = 0;
};

}  // namespace reshard
