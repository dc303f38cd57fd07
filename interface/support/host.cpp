#include "interface/support/host.h"

#include <algorithm>
#include <array>
#include <fstream>
#include <limits>
#include <memory>

#include <ifaddrs.h>
#include <netdb.h>
#include <sched.h>
#include <sys/stat.h>
#include <unistd.h>

#include "interface/support/fail.h"

namespace reshard {
namespace {

/// In cores. The file holds "max" if there is none.
double container_quota() {
  double allowed = 0;
  double period = 0;
  const bool limited = static_cast<bool>(std::ifstream("/sys/fs/cgroup/cpu.max") >> allowed >> period);
  return limited && period > 0 ? allowed / period : std::numeric_limits<double>::infinity();
}

}  // namespace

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

std::string address_of_interface(std::string_view name) {
  ifaddrs* first = nullptr;
  if (::getifaddrs(&first) != 0) fail_with_errno("cannot list the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> list(first, ::freeifaddrs);
  for (const ifaddrs* one = first; one != nullptr; one = one->ifa_next) {
    if (one->ifa_name != name || one->ifa_addr == nullptr) continue;
    const socklen_t size = one->ifa_addr->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
    std::array<char, NI_MAXHOST> text{};
    if (::getnameinfo(one->ifa_addr, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST) == 0) {
      return text.data();
    }
  }
  fail("this host has no network interface \"{}\" with an IP address", name);
}

std::vector<int> allowed_cores() {
  std::vector<int> cores;
  cpu_set_t set;
  if (::sched_getaffinity(0, sizeof(set), &set) != 0) return cores;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &set)) cores.push_back(core);
  }
  return cores;
}

int fair_share(std::span<const int> own, std::span<const std::vector<int>> everyones) {
  double share = 0;
  for (const int core : own) {
    const auto users =
        std::ranges::count_if(everyones, [&](const auto& cores) { return std::ranges::binary_search(cores, core); });
    share += 1 / static_cast<double>(users);
  }
  share = std::min(share, container_quota() / static_cast<double>(everyones.size()));
  // The margin keeps a sum of thirds from rounding down.
  return std::max(1, static_cast<int>(share + 0.01));
}

int threads_for(std::optional<int> wanted, int cores) {
  // More threads than this add nothing once the memory is saturated.
  constexpr int kMaxDefaultThreads = 8;
  constexpr int kMaxThreads = 256;
  const int threads = wanted.value_or(std::min(cores, kMaxDefaultThreads));
  if (threads < 1 || threads > kMaxThreads)
    fail("the number of threads must be from 1 to {}, not {}", kMaxThreads, threads);
  return threads;
}

}  // namespace reshard
