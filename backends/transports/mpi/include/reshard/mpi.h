#pragma once

#include <chrono>

#include <mpi.h>

#include <reshard/process_group.h>

// Link reshard::mpi for this.

namespace reshard {

/// The processes of `communicator`, which is duplicated, so that the caller's own messages are left alone.
/// Collective. MPI is called only from the thread that connects and updates.
/// Throws PeerError if some process has not joined within `timeout`.
[[nodiscard]] ProcessGroup mpi_group(MPI_Comm communicator,
                                     std::chrono::duration<double> timeout = std::chrono::minutes(5));

}  // namespace reshard
