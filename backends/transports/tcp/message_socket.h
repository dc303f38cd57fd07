#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "interface/support/posix.h"

namespace reshard::tcp {

/// Messages over a connected stream socket. No call blocks.
class MessageSocket {
 public:
  enum class Kind : std::uint64_t {
    message,
    close_reason,  ///< Says why the stream ends.
  };

  explicit MessageSocket(Descriptor socket);

  /// Sends more of a message, of which `sent` bytes have gone before. Returns whether that was all, or all in vain.
  [[nodiscard]] bool send_some(Kind kind, std::string_view text, std::size_t& sent);
  void end_sending();

  /// Takes in what has come.
  void receive_some();
  [[nodiscard]] bool try_take(std::string& message);
  /// Once the stream has ended and all its messages are taken: its close reason, or "" if it broke off.
  [[nodiscard]] std::optional<std::string> ending() const;
  /// Whether what comes next is no frame. Nothing after it can be read.
  [[nodiscard]] bool is_garbled() const;

 private:
  struct Header {
    Kind kind = Kind::message;
    std::uint64_t length = 0;
  };

  [[nodiscard]] std::optional<Header> first_header() const;
  /// The first text in the inbox, if it is complete and of this kind.
  [[nodiscard]] std::optional<std::string_view> front(Kind kind) const;

  Descriptor socket_;
  std::string inbox_;
  bool ended_ = false;
  bool in_mid_message_ = false;
};

}  // namespace reshard::tcp
