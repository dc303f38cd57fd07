#include <reshard/mpi.h>

#include "support/catch.h"
#include "support/job.h"
#include "support/layouts.h"

namespace reshard::test {
namespace {

TEST_CASE("an update leaves the caller's own messages alone") {
  FOR_EACH_JOB(job);
  const Side side(Ranks{{all_of({"a", {300}})}});
  CHECK(run(job, [&](const Process& process) {
          int received = -1;
          MPI_Request request = MPI_REQUEST_NULL;
          MPI_Irecv(&received, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &request);
          const std::string verdict = sync(side.on({0}), side.on({1}), job.options(), process.group);
          MPI_Send(&process.number, 1, MPI_INT, process.number, 0, MPI_COMM_WORLD);
          MPI_Wait(&request, MPI_STATUS_IGNORE);
          return received == process.number ? verdict : "a message of the update reached the caller";
        }) == "right");
}

TEST_CASE("making a group has a deadline") {
  const std::vector<std::string> outcomes = run_each(jobs().front(), [](const Process& process) {
    // The latecomer joins in the end, or MPI would be left with a collective that never completes.
    const bool late = process.number == 1;
    MPI_Comm communicator = MPI_COMM_NULL;
    MPI_Comm_dup(MPI_COMM_WORLD, &communicator);
    if (late) process.freeze();
    return std::to_string(mpi_group(communicator, std::chrono::milliseconds(late ? 20'000 : 50)).processes());
  });
  CHECK(outcomes[0] == "PeerError: not every process joined the group within 0.05 s");
}

TEST_CASE("a group's timeout that would overflow the clock is refused") {
  CHECK(message_of([] { return mpi_group(MPI_COMM_WORLD, std::chrono::duration<double>(1e300)); }) ==
        "the timeout must be above 0 s and at most a year, not 1e+300 s");
}

}  // namespace
}  // namespace reshard::test
