#include "bench/job.h"
#include "interface/support/fail.h"

namespace reshard::cli {

bool was_built_with_mpi() { return false; }

Job::Job(Seconds timeout) : timeout_(timeout) {
  // Carrying on alone would look like success.
  if (was_launched()) fail("this program was built without MPI, so it cannot run under mpirun");
}

Job::~Job() = default;

}  // namespace reshard::cli
