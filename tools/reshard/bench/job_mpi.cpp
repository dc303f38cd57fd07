#include <algorithm>
#include <cstdio>
#include <future>
#include <thread>

#include <reshard/mpi.h>

#include "bench/job.h"
#include "commands.h"
#include "interface/support/fail.h"
#include "interface/transport.h"
#include "terminal.h"

namespace reshard::cli {
namespace {

// Starting MPI takes a while even when all is well, whatever the timeout for updates.
constexpr Seconds kShortestStart{30};
constexpr Seconds kLongestStart = std::chrono::hours(24);
constexpr Seconds kTimeForOthersToPrint{0.5};

/// Runs a call that has no timeout of its own, and ends the program if it hangs.
template <class Call>
void with_watchdog(const char* name, Seconds timeout, Call call) {
  std::promise<void> returned;
  const std::jthread watchdog([&, future = returned.get_future()] {
    if (future.wait_for(timeout) == std::future_status::ready) return;
    say(fmt::format("{} did not return within {} s; some process is missing or stuck", name, timeout.count()));
    std::_Exit(kFailed);
  });
  call();
  returned.set_value();
}

}  // namespace

bool was_built_with_mpi() { return true; }

Job::Job(Seconds timeout) : timeout_(std::clamp(timeout, kShortestStart, kLongestStart)) {
  if (!was_launched()) return;
  with_watchdog("MPI_Init", timeout_, [] {
    int provided = 0;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided);
  });
  group_ = mpi_group(MPI_COMM_WORLD, timeout_);
}

Job::~Job() {
  if (!was_launched()) return;
  if (control_of(group_).broken()) {
    // MPI_Finalize would wait for the lost process. Leaving without it makes the launcher end the job.
    std::this_thread::sleep_for(kTimeForOthersToPrint);
    return;
  }
  with_watchdog("MPI_Finalize", timeout_, [&] {
    group_ = ProcessGroup::alone();
    MPI_Finalize();
  });
}

}  // namespace reshard::cli
