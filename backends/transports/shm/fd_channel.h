#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "interface/support/posix.h"

namespace reshard::shm {

/// Passes file descriptors between processes of one user, through an abstract socket that leaves no file behind.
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
  Descriptor socket_;
  std::string address_;
};

}  // namespace reshard::shm
