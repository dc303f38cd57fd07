#include "backends/sockets/socket_plane.h"

#include "interface/fail.h"

namespace reshard::sockets {
namespace {

constexpr Seconds kWatchInterval = std::chrono::milliseconds(20);

}  // namespace

SocketPlane::SocketPlane(int process, std::vector<std::string> names, std::vector<Descriptor>&& sockets, Hooks hooks)
    : process_(process), names_(std::move(names)), hooks_(std::move(hooks)) {
  if (process < 0 || process >= processes() || std::ssize(sockets) != (process == 0 ? processes() - 1 : 1)) {
    fail("process {} of {} cannot have {} sockets", process, processes(), sockets.size());
  }
  int peer = process == 0 ? 1 : 0;
  for (Descriptor& socket : sockets) {
    polled_.push_back({socket.get(), POLLRDHUP, 0});
    channels_.try_emplace(peer++, std::move(socket));
  }
}

Channel& SocketPlane::channel(int peer) {
  const auto found = channels_.find(peer);
  if (found == channels_.end()) fail("{} has no socket to process {}", name_of(process_), peer);
  return found->second;
}

bool SocketPlane::send(int peer, std::string_view message, Deadline deadline) {
  fail_if_left();
  std::size_t sent = 0;
  return wait_until(deadline, [&] {
    if (channel(peer).send_some(Channel::Kind::message, message, sent)) return true;
    // Other peers are not watched, as one that has had its last message is free to go.
    notice_interruption();
    fail_if_left();
    return false;
  });
}

bool SocketPlane::try_receive(int peer, std::string& message, Deadline /*deadline*/) {
  fail_if_left();
  channel(peer).pump();
  if (channel(peer).try_take(message)) return true;
  notice_ending(peer);
  watch();
  return false;
}

void SocketPlane::watch() {
  if (Clock::now() >= next_watch_) {
    notice_interruption();
    notice_endings();
    next_watch_ = after(kWatchInterval);
  }
  fail_if_left();
}

void SocketPlane::notice_interruption() {
  if (hooks_.interrupted()) leave(fmt::format("{} was interrupted", name_of(process_)));
}

void SocketPlane::notice_ending(int peer) {
  if (channel(peer).is_garbled()) leave(fmt::format("{} sent a malformed frame", name_of(peer)));
  const std::optional<std::string> farewell = channel(peer).ending();
  if (!farewell || ending_) return;
  leave(farewell->empty() ? fmt::format("{} is gone: its connection broke off", name_of(peer)) : *farewell);
  ending_->is_sudden = farewell->empty();
}

void SocketPlane::notice_endings() {
  if (::poll(polled_.data(), polled_.size(), 0) <= 0) return;
  auto polled = polled_.begin();
  for (auto& [peer, one] : channels_) {
    if ((polled++)->revents == 0) continue;
    one.pump();
    notice_ending(peer);
  }
}

const std::optional<SocketPlane::Ending>& SocketPlane::ending() {
  notice_endings();
  return ending_;
}

void SocketPlane::leave(std::string reason) {
  if (ending_) return;
  ending_ = {std::move(reason)};
  for (auto& [peer, one] : channels_) {
    // A peer with no room for the reason still sees the end.
    std::size_t sent = 0;
    static_cast<void>(one.send_some(Channel::Kind::farewell, ending_->reason, sent));
    one.end_sending();
  }
}

void SocketPlane::fail_if_left() const {
  if (ending_) fail<PeerError>("{}", ending_->reason);
}

}  // namespace reshard::sockets
