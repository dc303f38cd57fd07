#include "interface/support/host.h"

#include <fstream>

#include <sys/stat.h>
#include <unistd.h>

#include "interface/support/fail.h"

namespace reshard {

std::string machine_identity() {
  constexpr const char* kPath = "/proc/sys/kernel/random/boot_id";
  std::string boot;
  if (!(std::ifstream(kPath) >> boot)) fail_with_errno("cannot read {}", kPath);
  return boot;
}

std::string host_identity() {
  // A kernel without namespaces has no such file, and then all processes share one.
  struct stat network {};
  if (::stat("/proc/self/ns/net", &network) != 0) network.st_ino = 0;
  return fmt::format("{}/{}/{}", machine_identity(), network.st_ino, ::getuid());
}

}  // namespace reshard
