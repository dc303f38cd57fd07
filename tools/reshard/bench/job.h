// This finds the processes that were launched together with this one.
#pragma once

#include <cstdlib>

#include <reshard/process_group.h>

#include "interface/support/deadline.h"

namespace reshard::cli {

/// Whether mpirun, mpiexec or srun started this process.
[[nodiscard]] inline bool was_launched() {
  return std::getenv("OMPI_COMM_WORLD_SIZE") != nullptr || std::getenv("PMIX_RANK") != nullptr ||
         std::getenv("PMI_SIZE") != nullptr;
}

[[nodiscard]] bool was_built_with_mpi();

/// The processes that were launched together, or this one alone. MPI is started only for the former.
class Job {
 public:
  explicit Job(Seconds timeout);
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job();

  [[nodiscard]] const ProcessGroup& group() const { return group_; }

 private:
  [[maybe_unused]] Seconds timeout_;
  ProcessGroup group_ = ProcessGroup::alone();
};

}  // namespace reshard::cli
