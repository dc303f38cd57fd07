#include "backends/transports/tcp/tcp_transport.h"

#include <sys/eventfd.h>
#include <sys/socket.h>

#include "interface/support/fail.h"

namespace reshard::tcp {
namespace {

constexpr std::size_t kLengthBytes = sizeof(std::uint64_t);

}  // namespace

TcpTransport::TcpTransport(const ControlPlane& control, NetworkNeeds needs)
    : control_(control),
      needs_(std::move(needs)),
      received_(Mapping::anonymous(needs_.slots * needs_.incoming_bytes)),
      wake_up_(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (!wake_up_) fail_with_errno("cannot open the network transport");
}

TcpTransport::~TcpTransport() {
  stopping_ = true;
  wake();
  if (thread_.joinable()) thread_.join();
}

void TcpTransport::start(std::vector<Descriptor>&& sockets) {
  if (sockets.size() != peers().size()) fail("{} peers cannot have {} sockets", peers().size(), sockets.size());
  for (std::size_t at = 0; at < sockets.size(); ++at) links_[peers()[at]].socket = std::move(sockets[at]);
  polled_.assign(links_.size() + 1, {wake_up_.get(), POLLIN, 0});
  thread_ = std::thread([this] { run(); });
}

void TcpTransport::send(int peer, int slot, std::span<const std::byte> bucket) {
  post(links_.at(peer).outgoing, slot, {const_cast<std::byte*>(bucket.data()), bucket.size()});
}

bool TcpTransport::released(int peer, int slot) { return is_finished(links_.at(peer).outgoing, peer, slot); }

void TcpTransport::expect(int peer, int slot, std::size_t bytes) {
  post(links_.at(peer).incoming, slot, received_.bytes().subspan(slot * needs_.incoming_bytes, bytes));
}

std::span<const std::byte> TcpTransport::arrived(int peer, int slot) {
  const Queue& queue = links_.at(peer).incoming;
  if (!is_finished(queue, peer, slot)) return {};
  const Transfer& transfer = queue.transfers[queue.number_in_slot[slot] % kMaxSlots];
  return transfer.memory.first(transfer.length);
}

void TcpTransport::post(Queue& queue, int slot, std::span<std::byte> memory) {
  queue.number_in_slot[slot] = queue.posted;
  queue.transfers[queue.posted % kMaxSlots] = {memory, memory.size()};
  ++queue.posted;
  wake();
}

bool TcpTransport::is_finished(const Queue& queue, int peer, int slot) const {
  const int error = queue.error;  // First, as what was finished before it still counts.
  if (queue.finished > queue.number_in_slot[slot]) return true;
  if (error == 0) return false;
  fail<PeerError>("the link to {} failed: {}", control_.name_of(peer), std::generic_category().message(error));
}

void TcpTransport::wake() const { ::eventfd_write(wake_up_.get(), 1); }

void TcpTransport::run() noexcept {
  while (!stopping_) {
    bool has_moved = false;
    for (auto& [peer, link] : links_) {
      for (const bool sends : {true, false}) has_moved |= advance(link, sends);
    }
    if (!has_moved) wait_for_work();
  }
}

bool TcpTransport::advance(Link& link, bool sends) {
  Queue& queue = sends ? link.outgoing : link.incoming;
  if (!queue.has_work()) return false;
  auto& [memory, length, moved] = queue.transfers[queue.finished % kMaxSlots];
  const std::span<std::byte> rest = moved < kLengthBytes ? std::as_writable_bytes(std::span(&length, 1)).subspan(moved)
                                                         : memory.first(length).subspan(moved - kLengthBytes);
  const int flags = MSG_DONTWAIT | MSG_NOSIGNAL | (sends && moved < kLengthBytes ? MSG_MORE : 0);
  const ssize_t count = sends ? ::send(link.socket.get(), rest.data(), rest.size(), flags)
                              : ::recv(link.socket.get(), rest.data(), rest.size(), MSG_DONTWAIT);
  if (count <= 0) {
    if (count == 0 || (errno != EAGAIN && errno != EINTR)) queue.error = count == 0 ? ECONNRESET : errno;
    return false;
  }
  moved += count;
  if (moved == kLengthBytes && (length == 0 || length > memory.size())) {
    queue.error = EBADMSG;
  } else if (moved > kLengthBytes && moved - kLengthBytes == length) {
    ++queue.finished;
  }
  return true;
}

void TcpTransport::wait_for_work() {
  auto polled = polled_.begin();
  for (const auto& [peer, link] : links_) {
    const int events = (link.outgoing.has_work() ? POLLOUT : 0) | (link.incoming.has_work() ? POLLIN : 0);
    // An idle socket whose peer has gone would end every wait.
    *polled++ = {events == 0 ? -1 : link.socket.get(), static_cast<short>(events), 0};
  }
  ::poll(polled_.data(), polled_.size(), -1);
  eventfd_t posts = 0;
  ::eventfd_read(wake_up_.get(), &posts);
}

}  // namespace reshard::tcp
