// Jobs whose processes are those of mpirun. Each runs every test, and sees every process's outcome.

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <iostream>
#include <utility>

#include <sched.h>

#include <reshard/mpi.h>

#include "support/job.h"
#include "support/runner.h"

namespace reshard::test {
namespace {

constexpr int kSkipped = 77;

int process = 0;
int processes = 0;
bool two_hosts = false;

std::string broadcast(std::string text, int from) {
  int length = static_cast<int>(text.size());
  MPI_Bcast(&length, 1, MPI_INT, from, MPI_COMM_WORLD);
  text.resize(length);
  MPI_Bcast(text.data(), length, MPI_CHAR, from, MPI_COMM_WORLD);
  return text;
}

/// Gives the last process a network namespace of its own, which parts it from the others as another host
/// would. MPI's channels are open by now, and go on working. Returns the reason if that is not permitted.
std::string move_last_process_away() {
  const bool refused = process == processes - 1 && ::unshare(CLONE_NEWNET) != 0;
  return broadcast(refused ? std::strerror(errno) : "", processes - 1);
}

int run_tests(int argc, char** argv) {
  MPI_Comm_rank(MPI_COMM_WORLD, &process);
  MPI_Comm_size(MPI_COMM_WORLD, &processes);
  two_hosts = std::getenv("RESHARD_TEST_TWO_HOSTS") != nullptr;
  if (process != 0) std::cout.rdbuf(nullptr);
  if (const std::string reason = two_hosts ? move_last_process_away() : ""; !reason.empty()) {
    std::cout << "Skipped: a second host takes a network namespace, and unshare says: " << reason << '\n';
    return kSkipped;
  }
  return run_catch(argc, argv) == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}

}  // namespace

std::vector<Job> jobs() {
  if (two_hosts) {
    std::vector<int> hosts(processes);
    hosts.back() = 1;
    return {{processes, TransportChoice::automatic, hosts}};
  }
  return {{processes, TransportChoice::shared_memory}, {processes, TransportChoice::network}};
}

std::vector<std::string> run_each(const Job& /*job*/, const Body& body) {
  bool met = false;
  const auto wait_for_all = [] { MPI_Barrier(MPI_COMM_WORLD); };
  const auto meet_once = [&] {
    if (!std::exchange(met, true)) wait_for_all();
  };
  const ProcessGroup group = mpi_group(MPI_COMM_WORLD);
  const std::string own = outcome_of([&] { return body({group, process, meet_once, wait_for_all}); });
  meet_once();
  std::vector<std::string> outcomes(processes);
  for (int from = 0; from < processes; ++from) outcomes[from] = broadcast(own, from);
  return outcomes;
}

}  // namespace reshard::test

int main(int argc, char** argv) {
  int provided = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
  const int status = reshard::test::run_tests(argc, argv);
  MPI_Finalize();
  return status;
}
