#include "api/connect/cores.h"

#include <algorithm>
#include <fstream>
#include <limits>

#include <sched.h>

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
