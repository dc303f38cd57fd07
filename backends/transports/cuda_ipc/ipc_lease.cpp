#include "backends/transports/cuda_ipc/ipc_lease.h"

#include <algorithm>
#include <thread>

#include <sys/socket.h>
#include <sys/un.h>

#include "interface/support/forks.h"

namespace reshard::cuda {
namespace {

/// Makes a socket, and binds or connects it to the abstract `name`. Gives none if that fails, and leaves `errno`.
Descriptor socket_at(const std::string& name, int (*attach)(int, const sockaddr*, socklen_t)) {
  Descriptor socket(keep_from_forks([] { return ::socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0); }));
  sockaddr_un address{AF_UNIX, {}};
  const std::size_t length =
      offsetof(sockaddr_un, sun_path) + 1 + name.copy(address.sun_path + 1, sizeof(address.sun_path) - 1);
  if (!socket ||
      attach(socket.get(), reinterpret_cast<const sockaddr*>(&address), static_cast<socklen_t>(length)) == 0) {
    return socket;
  }
  const int cause = errno;
  socket = Descriptor();
  errno = cause;
  return socket;
}

/// When in doubt, it is.
bool is_held(const std::string& lease) { return socket_at(lease, ::connect) || errno != ECONNREFUSED; }

}  // namespace

Descriptor take_lease(const std::string& name) {
  Descriptor lease = socket_at(name, ::bind);
  if (!lease) fail_with_errno("cannot open a local socket");
  return lease;
}

void drop_when_unleased(std::shared_ptr<void> memory, std::vector<std::string> leases, Deadline deadline) noexcept {
  if (wait_until(deadline, [&] { return std::ranges::none_of(leases, is_held); })) return;
  // Owned by no scope, so that it is kept for good if there can be no thread.
  auto* kept = new (std::nothrow) std::shared_ptr<void>(std::move(memory));
  try {
    std::thread([kept, leases = std::move(leases)] {
      while (std::ranges::any_of(leases, is_held)) std::this_thread::sleep_for(std::chrono::milliseconds(20));
      delete kept;
    }).detach();
  } catch (const std::exception&) {
  }
}

}  // namespace reshard::cuda
