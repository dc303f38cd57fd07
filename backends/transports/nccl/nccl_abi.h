#pragma once

#include <array>
#include <cstddef>

#include <reshard/stream.h>

// The little of NCCL's binary interface that reshard uses, so that building it needs no NCCL. A test compares it
// with nccl.h.

struct ncclComm;

namespace reshard::cuda::nccl {

enum class Result : int { success = 0, in_progress = 7 };
enum class Type : int { bytes = 1 };

struct Id {
  std::array<unsigned char, 128> bytes{};
};

/// The fields that version 2.14 began with. NCCL goes by `size`, and has defaults for the rest.
struct Config {
  std::size_t size = sizeof(Config);
  unsigned magic = 0xcafebeef;
  unsigned version = 21400;
  int blocking = 0;
};

using GetVersion = Result(int* version);
using GetUniqueId = Result(Id* id);
using GetErrorString = const char*(Result result);
using GetLastError = const char*(ncclComm* communicator);
using CommInitRankConfig = Result(ncclComm** communicator, int ranks, Id id, int rank, Config* config);
using CommGetAsyncError = Result(ncclComm* communicator, Result* state);
using CommCount = Result(ncclComm* communicator, int* ranks);
using CommAbort = Result(ncclComm* communicator);
using Group = Result();
using Send = Result(const void* from, std::size_t count, Type type, int peer, ncclComm* communicator, Stream stream);
using Recv = Result(void* to, std::size_t count, Type type, int peer, ncclComm* communicator, Stream stream);

}  // namespace reshard::cuda::nccl
