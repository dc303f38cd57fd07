#pragma once

#include <memory>

#include <mpi.h>

#include "interface/transport.h"

namespace reshard::mpi {

/// Buckets as MPI messages with `tag`, sent straight from the ring. The communicator must outlive it.
[[nodiscard]] std::unique_ptr<Transport> open_transport(MPI_Comm communicator, int tag, int processes,
                                                        const NetworkNeeds& needs);

}  // namespace reshard::mpi
