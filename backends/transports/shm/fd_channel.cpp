#include "backends/transports/shm/fd_channel.h"

#include <array>
#include <cstring>
#include <random>
#include <vector>

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "interface/support/fail.h"
#include "interface/support/posix.h"

namespace reshard::shm {
namespace {

struct SocketAddress {
  sockaddr_un name{AF_UNIX, {}};
  socklen_t length;

  /// The zero before the text makes it abstract.
  explicit SocketAddress(std::string_view text)
      : length(static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 +
                                      text.copy(name.sun_path + 1, sizeof(name.sun_path) - 1))) {}

  [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&name); }
};

/// A message whose body is one number, with room for a descriptor and the sender's credentials.
struct MessageBuffer {
  int sender = 0;
  iovec body{&sender, sizeof(sender)};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int)) + CMSG_SPACE(sizeof(ucred))> control{};
  msghdr header{nullptr, 0, &body, 1, control.data(), control.size(), 0};
};

bool should_retry() { return errno == EAGAIN || errno == EINTR || errno == ETOOMANYREFS; }

Descriptor open_socket() {
  return Descriptor(keep_from_forks([] { return ::socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); }));
}

}  // namespace

std::string make_socket_name() {
  std::random_device random;
  return fmt::format("reshard-{:08x}{:08x}{:08x}", random(), random(), random());
}

Descriptor bind_socket(std::string_view name) {
  Descriptor socket = open_socket();
  const SocketAddress address(name);
  if (!socket || ::bind(socket.get(), address.get(), address.length) != 0)
    fail_with_errno("cannot open a local socket");
  return socket;
}

bool is_bound(std::string_view name) {
  const Descriptor socket = open_socket();
  const SocketAddress address(name);
  return !socket || ::connect(socket.get(), address.get(), address.length) == 0 || errno != ECONNREFUSED;
}

FdChannel::FdChannel() {
  const int enabled = 1;
  if (::setsockopt(socket_.get(), SOL_SOCKET, SO_PASSCRED, &enabled, sizeof(enabled)) != 0) {
    fail_with_errno("cannot open a local socket to share memory through");
  }
}

bool FdChannel::try_send(std::string_view address, int sender, const Descriptor& descriptor) const {
  SocketAddress peer(address);
  MessageBuffer buffer{sender};
  buffer.header.msg_name = &peer.name;
  buffer.header.msg_namelen = peer.length;
  buffer.header.msg_controllen = CMSG_SPACE(sizeof(int));
  cmsghdr* rights = CMSG_FIRSTHDR(&buffer.header);
  rights->cmsg_len = CMSG_LEN(sizeof(int));
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  const int number = descriptor.get();
  std::memcpy(CMSG_DATA(rights), &number, sizeof(number));

  if (::sendmsg(socket_.get(), &buffer.header, MSG_NOSIGNAL) >= 0) return true;
  if (should_retry()) return false;
  fail_with_errno("cannot hand shared memory to another process");
}

std::optional<FdChannel::Message> FdChannel::try_receive() const {
  MessageBuffer buffer;
  const ssize_t length = ::recvmsg(socket_.get(), &buffer.header, MSG_CMSG_CLOEXEC);
  if (length < 0 && should_retry()) return std::nullopt;
  if (length < 0) fail_with_errno("cannot take shared memory from another process");

  std::vector<Descriptor> descriptors;
  bool same_user = false;
  for (cmsghdr* part = CMSG_FIRSTHDR(&buffer.header); part != nullptr; part = CMSG_NXTHDR(&buffer.header, part)) {
    if (part->cmsg_type == SCM_CREDENTIALS) {
      ucred credentials{};
      std::memcpy(&credentials, CMSG_DATA(part), sizeof(credentials));
      same_user = credentials.uid == ::getuid();
    }
    for (std::size_t at = 0; part->cmsg_type == SCM_RIGHTS && CMSG_LEN(at) < part->cmsg_len; at += sizeof(int)) {
      int number = -1;
      std::memcpy(&number, CMSG_DATA(part) + at, sizeof(number));
      descriptors.emplace_back(number);
    }
  }
  if (!same_user || length != sizeof(buffer.sender)) return std::nullopt;
  if (descriptors.size() != 1) fail<SystemError>("cannot take shared memory from another process: too many open files");
  return Message{buffer.sender, std::move(descriptors.front())};
}

}  // namespace reshard::shm
