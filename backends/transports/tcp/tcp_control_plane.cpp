#include "backends/transports/tcp/tcp_control_plane.h"

#include "interface/support/fail.h"

namespace reshard::tcp {
namespace {

constexpr Seconds kWatchInterval = std::chrono::milliseconds(20);

}  // namespace

TcpControlPlane::TcpControlPlane(int process, std::vector<std::string> names, std::vector<Descriptor>&& sockets,
                                 Hooks hooks)
    : process_(process), names_(std::move(names)), hooks_(std::move(hooks)) {
  if (process < 0 || process >= processes() || std::ssize(sockets) != (process == 0 ? processes() - 1 : 1)) {
    fail("process {} of {} cannot have {} sockets", process, processes(), sockets.size());
  }
  int peer = process == 0 ? 1 : 0;
  for (Descriptor& socket : sockets) {
    polled_.push_back({socket.get(), POLLRDHUP, 0});
    sockets_.try_emplace(peer++, std::move(socket));
  }
}

MessageSocket& TcpControlPlane::socket_to(int peer) {
  const auto found = sockets_.find(peer);
  if (found == sockets_.end()) fail("{} has no socket to process {}", name_of(process_), peer);
  return found->second;
}

bool TcpControlPlane::send(int peer, std::string_view message, Deadline deadline) {
  fail_if_left();
  std::size_t sent = 0;
  return wait_until(deadline, [&] {
    if (socket_to(peer).send_some(MessageSocket::Kind::message, message, sent)) return true;
    // Other peers are not watched, as one that has had its last message is free to go.
    notice_interruption();
    fail_if_left();
    return false;
  });
}

bool TcpControlPlane::try_receive(int peer, std::string& message, Deadline /*deadline*/) {
  fail_if_left();
  socket_to(peer).receive_some();
  if (socket_to(peer).try_take(message)) return true;
  notice_ending(peer);
  watch();
  return false;
}

void TcpControlPlane::watch() {
  if (Clock::now() >= next_watch_) {
    notice_interruption();
    notice_endings();
    next_watch_ = after(kWatchInterval);
  }
  fail_if_left();
}

void TcpControlPlane::notice_interruption() {
  if (hooks_.interrupted()) leave(fmt::format("{} was interrupted", name_of(process_)));
}

void TcpControlPlane::notice_ending(int peer) {
  if (socket_to(peer).is_garbled()) leave(fmt::format("{} sent a malformed frame", name_of(peer)));
  const std::optional<std::string> close_reason = socket_to(peer).ending();
  if (!close_reason || ending_) return;
  leave(close_reason->empty() ? fmt::format("{} is gone: its connection broke off", name_of(peer)) : *close_reason);
  ending_->is_sudden = close_reason->empty();
}

void TcpControlPlane::notice_endings() {
  if (::poll(polled_.data(), polled_.size(), 0) <= 0) return;
  auto polled = polled_.begin();
  for (auto& [peer, one] : sockets_) {
    if ((polled++)->revents == 0) continue;
    one.receive_some();
    notice_ending(peer);
  }
}

const std::optional<TcpControlPlane::Ending>& TcpControlPlane::ending() {
  notice_endings();
  return ending_;
}

void TcpControlPlane::leave(std::string reason) {
  if (ending_) return;
  ending_ = {std::move(reason)};
  for (auto& [peer, one] : sockets_) {
    // A peer with no room for the reason still sees the end.
    std::size_t sent = 0;
    static_cast<void>(one.send_some(MessageSocket::Kind::close_reason, ending_->reason, sent));
    one.end_sending();
  }
}

void TcpControlPlane::fail_if_left() const {
  if (ending_) fail<PeerError>("{}", ending_->reason);
}

}  // namespace reshard::tcp
