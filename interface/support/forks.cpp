#include <map>
#include <mutex>

#include <fcntl.h>
#include <pthread.h>
#include <sys/stat.h>
#include <unistd.h>

#include "interface/support/posix.h"

namespace reshard {
namespace {

/// Tells a socket from whatever has its number after it is closed.
using Identity = std::pair<dev_t, ino_t>;

Identity identity_of(int descriptor) {
  struct stat status {};
  return ::fstat(descriptor, &status) == 0 ? Identity(status.st_dev, status.st_ino) : Identity();
}

struct Registry {
  std::mutex mutex;
  std::map<int, Identity> sockets;
};

/// Never destroyed, as another thread may fork while this one exits.
Registry& registry() {
  static auto* const one = new Registry;
  return *one;
}

void drop_in_child() {
  for (const auto& [number, identity] : registry().sockets) {
    if (identity_of(number) != identity) continue;
    // The number stays taken, as its owner may yet close it. Closing first makes room under the limit.
    ::close(number);
    if (const int blank = ::open("/dev/null", O_RDONLY | O_CLOEXEC); blank >= 0 && blank != number) {
      ::dup3(blank, number, O_CLOEXEC);
      ::close(blank);
    }
  }
  registry().mutex.unlock();
}

}  // namespace

int keep_from_forks(const std::function<int()>& open) {
  Registry& all = registry();
  [[maybe_unused]] static const int installed =
      ::pthread_atfork([] { registry().mutex.lock(); }, [] { registry().mutex.unlock(); }, drop_in_child);
  const std::scoped_lock lock(all.mutex);
  const int number = open();
  if (number >= 0) all.sockets[number] = identity_of(number);
  return number;
}

}  // namespace reshard
