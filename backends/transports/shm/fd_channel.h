#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "interface/support/posix.h"

namespace reshard::shm {

// Abstract sockets leave no file behind, and their names end with their process however that dies.

/// Printable, and of no other socket anywhere.
[[nodiscard]] std::string make_socket_name();
/// For datagrams. Throws SystemError.
[[nodiscard]] Descriptor bind_socket(std::string_view name);
/// When in doubt, it is.
[[nodiscard]] bool is_bound(std::string_view name);

/// Passes file descriptors between processes of one user, through an abstract socket.
class FdChannel {
 public:
  struct Message {
    int sender = 0;
    Descriptor descriptor;
  };

  FdChannel();

  /// Printable, and valid for as long as this object lives.
  [[nodiscard]] const std::string& address() const { return address_; }

  /// Returns false if the other side's queue is full.
  [[nodiscard]] bool try_send(std::string_view address, int sender, const Descriptor& descriptor) const;
  /// Anyone can write to an abstract socket, so this drops what other users send.
  [[nodiscard]] std::optional<Message> try_receive() const;

 private:
  std::string address_ = make_socket_name();
  Descriptor socket_ = bind_socket(address_);
};

}  // namespace reshard::shm
