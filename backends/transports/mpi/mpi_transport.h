#pragma once

#include <memory>
#include <vector>

#include "backends/transports/mpi/request.h"
#include "interface/support/posix.h"
#include "interface/transport.h"

namespace reshard::mpi {

/// Buckets as MPI messages with a tag of their own, sent straight from the ring. The communicator must outlive it.
class MpiTransport final : public Transport {
 public:
  MpiTransport(MPI_Comm communicator, int tag, int processes, const NetworkNeeds& needs)
      : communicator_(communicator),
        tag_(tag),
        needs_(needs),
        received_(std::make_shared<Mapping>(Mapping::anonymous(needs.slots * needs.incoming_bytes))),
        sends_(static_cast<std::size_t>(needs.slots) * processes),
        receives_(needs.slots) {}

  MpiTransport(const MpiTransport&) = delete;
  MpiTransport& operator=(const MpiTransport&) = delete;

  ~MpiTransport() override {
    for (Request& request : sends_) {
      if (request.abandon()) keep_forever(needs_.ring);
    }
    for (Request& request : receives_) {
      if (request.abandon()) keep_forever(received_);
    }
  }

  void send(int peer, int slot, std::span<const std::byte> bucket) override {
    sending(peer, slot).send(bucket, peer, tag_, communicator_);
  }

  bool released(int peer, int slot) override { return sending(peer, slot).done(); }

  void expect(int peer, int slot, std::size_t bytes) override {
    receives_[slot].receive(landing(slot).first(bytes), peer, tag_, communicator_);
  }

  std::span<const std::byte> arrived(int /*peer*/, int slot) override {
    return receives_[slot].done() ? landing(slot).first(receives_[slot].received()) : std::span<std::byte>();
  }

  /// The sender was free of the bucket as soon as it had been copied here.
  void release(int /*peer*/, int /*slot*/) override {}

 private:
  Request& sending(int peer, int slot) { return sends_[static_cast<std::size_t>(peer) * needs_.slots + slot]; }

  [[nodiscard]] std::span<std::byte> landing(int slot) const {
    return received_->bytes().subspan(slot * needs_.incoming_bytes, needs_.incoming_bytes);
  }

  MPI_Comm communicator_;
  int tag_;
  NetworkNeeds needs_;
  std::shared_ptr<Mapping> received_;
  std::vector<Request> sends_;
  std::vector<Request> receives_;
};

}  // namespace reshard::mpi
