#include "backends/transports/tcp/message_socket.h"

#include <array>
#include <cerrno>
#include <cstring>

#include <sys/socket.h>

namespace reshard::tcp {
namespace {

constexpr std::size_t kUsualInboxBytes = 4096;
// Far above the longest message, a layout, and what MPI can carry too.
constexpr std::size_t kMaxMessageBytes = std::size_t{1} << 31;

bool would_block() { return errno == EAGAIN || errno == EINTR; }

}  // namespace

MessageSocket::MessageSocket(Descriptor socket) : socket_(std::move(socket)) { inbox_.reserve(kUsualInboxBytes); }

bool MessageSocket::send_some(Kind kind, std::string_view text, std::size_t& sent) {
  // After a message that was given up half-way, the peer would take this one for the rest of it.
  if (sent == 0 && in_mid_message_) return true;
  const Header header{kind, text.size()};
  const std::string_view head =
      std::string_view(reinterpret_cast<const char*>(&header), sizeof(header)).substr(std::min(sent, sizeof(header)));
  const std::string_view body = text.substr(sent - std::min(sent, sizeof(header)));
  std::array<iovec, 2> parts{
      {{const_cast<char*>(head.data()), head.size()}, {const_cast<char*>(body.data()), body.size()}}};
  msghdr message{};
  message.msg_iov = parts.data();
  message.msg_iovlen = parts.size();
  const ssize_t count = ::sendmsg(socket_.get(), &message, MSG_DONTWAIT | MSG_NOSIGNAL);
  if (count < 0) return !would_block();
  sent += count;
  in_mid_message_ = sent < sizeof(header) + text.size();
  return !in_mid_message_;
}

void MessageSocket::end_sending() { ::shutdown(socket_.get(), SHUT_WR); }

void MessageSocket::receive_some() {
  std::array<char, 1 << 16> chunk;  // Left unset, as this is polled.
  while (!ended_ && !is_garbled() && inbox_.size() < sizeof(Header) + kMaxMessageBytes) {
    const ssize_t count = ::recv(socket_.get(), chunk.data(), chunk.size(), MSG_DONTWAIT);
    if (count < 0 && would_block()) return;
    ended_ = count <= 0;
    if (!ended_) inbox_.append(chunk.data(), count);
  }
}

std::optional<MessageSocket::Header> MessageSocket::first_header() const {
  Header header;
  if (inbox_.size() < sizeof(header)) return std::nullopt;
  std::memcpy(&header, inbox_.data(), sizeof(header));
  return header;
}

bool MessageSocket::is_garbled() const {
  const std::optional<Header> header = first_header();
  return header && (header->kind > Kind::close_reason || header->length > kMaxMessageBytes);
}

std::optional<std::string_view> MessageSocket::front(Kind kind) const {
  const std::optional<Header> header = first_header();
  if (!header || header->kind != kind || inbox_.size() - sizeof(Header) < header->length) return std::nullopt;
  return std::string_view(inbox_).substr(sizeof(Header), header->length);
}

bool MessageSocket::try_take(std::string& message) {
  const std::optional<std::string_view> text = front(Kind::message);
  if (!text) return false;
  message.assign(*text);
  inbox_.erase(0, sizeof(Header) + message.size());
  // Layouts come once, and can be long.
  if (inbox_.empty() && inbox_.capacity() > (std::size_t{1} << 16)) inbox_.shrink_to_fit();
  return true;
}

std::optional<std::string> MessageSocket::ending() const {
  if (!ended_ || front(Kind::message)) return std::nullopt;
  return std::string(front(Kind::close_reason).value_or(""));
}

}  // namespace reshard::tcp
