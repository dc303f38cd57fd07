#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string_view>

#include <mpi.h>

namespace reshard::mpi {

/// Throws PeerError, with MPI's own words, unless `code` is MPI_SUCCESS.
void check(int code, std::string_view call);

/// Whether MPI may be called: it has been initialised, and not yet finalised.
[[nodiscard]] bool is_running();

/// Keeps memory for good. MPI cannot call off a message that is under way, and may touch its bytes at any time.
void keep_forever(std::shared_ptr<const void> memory);

/// One non-blocking send or receive at a time. No MPI call has a timeout, so they are all polled.
class Request {
 public:
  Request() = default;
  Request(const Request&) = delete;
  Request& operator=(const Request&) = delete;

  void send(std::span<const std::byte> bytes, int peer, int tag, MPI_Comm communicator);
  void receive(std::span<std::byte> bytes, int peer, int tag, MPI_Comm communicator);

  /// Also drives all other messages on, since MPI has no thread for that.
  [[nodiscard]] bool done();
  /// The length of the last message received.
  [[nodiscard]] std::size_t received() const { return received_; }

  /// Gives up. Returns true if a message was under way; its memory must then be kept forever.
  [[nodiscard]] bool abandon() noexcept;

 private:
  MPI_Request request_ = MPI_REQUEST_NULL;
  bool receiving_ = false;
  std::size_t received_ = 0;
};

}  // namespace reshard::mpi
