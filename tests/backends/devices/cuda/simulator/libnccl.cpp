// NCCL's functions that reshard calls, under the declarations of the real nccl.h, for ranks in any processes.
// A group blocks its stream until each of its transfers has met the other end's. A rank that is gone is never reported.

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <span>
#include <utility>

#include <fcntl.h>
#include <nccl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "backends/transports/nccl/nccl_abi.h"
#include "tests/backends/devices/cuda/simulator/runtime.h"

using namespace reshard::simulator;

namespace reshard::simulator {

namespace abi = reshard::cuda::nccl;

static_assert(static_cast<int>(abi::Result::success) == ncclSuccess &&
              static_cast<int>(abi::Result::in_progress) == ncclInProgress);
static_assert(static_cast<int>(abi::Type::bytes) == ncclUint8);
static_assert(sizeof(abi::Id) == sizeof(ncclUniqueId));
static_assert(offsetof(abi::Config, magic) == offsetof(ncclConfig_t, magic) &&
              offsetof(abi::Config, version) == offsetof(ncclConfig_t, version) &&
              offsetof(abi::Config, blocking) == offsetof(ncclConfig_t, blocking));

constexpr int kMaxRanks = 8;
constexpr std::size_t kChunkBytes = 32 << 10;

/// From one rank to another.
struct Wire {
  std::atomic<std::uint64_t> receives;  // That have begun.
  std::atomic<std::size_t> wanted;      // By the last of them.
  std::atomic<std::size_t> filled;
  std::array<std::byte, kChunkBytes> chunk;
};

/// In memory that the ranks share.
struct World {
  struct Rank {
    std::atomic<bool> has_joined;
    std::size_t gpu;  // With its host.
    int version;
    int ranks;
  };

  std::array<Rank, kMaxRanks> ranks;
  std::array<std::array<Wire, kMaxRanks>, kMaxRanks> wires;
};

struct Transfer {
  bool sends;
  int peer;
  std::uint64_t address;
  std::size_t bytes;
  std::uint64_t number;  // Among those with this peer, in this direction, from 1.
  std::size_t moved = 0;
};

struct Group {
  int depth = 0;
  ncclComm* communicator = nullptr;
  std::shared_ptr<Queue> queue;
  std::vector<Transfer> transfers;
};

thread_local Group open_group;

int version_in(const Runtime& runtime) {
  return runtime.is_faulty("other nccl") ? NCCL_VERSION_CODE - 100 : NCCL_VERSION_CODE;
}

}  // namespace reshard::simulator

/// Never freed, so that a use after its end can be told.
struct ncclComm {  // NOLINT(readability-identifier-naming)
  World* world;
  int ranks;
  int rank;
  int gpu;
  ncclResult_t state = ncclInProgress;
  bool has_joined = false;
  bool is_aborted = false;
  int polls_to_go = 0;
  Group starting = {};
  std::array<std::array<std::uint64_t, kMaxRanks>, 2> counts = {};

  void go_on_joining(const Runtime& runtime) {
    const std::span<World::Rank> all = std::span(world->ranks).first(ranks);
    if (!std::ranges::all_of(all, [](const World::Rank& one) { return one.has_joined.load(); })) return;
    has_joined = true;
    state = runtime.is_faulty("nccl cannot join") ? ncclSystemError : ncclSuccess;
    for (const World::Rank& one : all) {
      demand(one.ranks == ranks && one.version == all[0].version,
             "ranks disagree on their number, or on NCCL's version");
      demand(std::ranges::count(all, one.gpu, &World::Rank::gpu) == 1, "two ranks of a communicator have one GPU");
    }
  }

  /// Returns whether `transfer` has ended.
  bool move(Runtime& runtime, Transfer& transfer) const {
    Wire& wire = transfer.sends ? world->wires[rank][transfer.peer] : world->wires[transfer.peer][rank];
    if (!transfer.sends && wire.receives + 1 == transfer.number) {
      wire.wanted = transfer.bytes;
      ++wire.receives;
    }
    if (transfer.moved == transfer.bytes) return true;
    if (wire.receives != transfer.number || (wire.filled == 0) != transfer.sends) return false;
    demand(wire.wanted == transfer.bytes, "a send of {} bytes meets a receive of {}", transfer.bytes,
           wire.wanted.load());
    const std::size_t bytes = std::min(kChunkBytes, transfer.bytes - transfer.moved);
    std::byte* memory = runtime.reach(gpu, transfer.address + transfer.moved, bytes, "NCCL");
    transfer.sends ? std::memcpy(wire.chunk.data(), memory, bytes) : std::memcpy(memory, wire.chunk.data(), bytes);
    wire.filled = transfer.sends ? bytes : 0;
    return (transfer.moved += bytes) == transfer.bytes;
  }

  void put_on_stream(Runtime& runtime) {
    const std::int64_t number = ++runtime.counts["nccl groups"];
    const bool breaks =
        (number == 1 && runtime.is_faulty("nccl cannot send")) || (number == 3 && runtime.is_faulty("nccl breaks"));
    state = ncclSuccess;
    runtime.enqueue(*starting.queue, "nccl",
                    [this, &runtime, breaks, transfers = std::move(starting.transfers)]() mutable {
                      if (is_aborted) return true;
                      if (breaks) {
                        // The kernel gives up, and so its stream goes on.
                        state = ncclRemoteError;
                        return true;
                      }
                      // Transfers with one peer in one direction take turns, and all else is side by side.
                      std::set<std::pair<bool, int>> busy;
                      for (Transfer& transfer : transfers) {
                        if (!busy.contains({transfer.sends, transfer.peer}) && !move(runtime, transfer))
                          busy.emplace(transfer.sends, transfer.peer);
                      }
                      return busy.empty();
                    });
    starting = {};
  }
};

namespace {

ncclResult_t add_to_group(bool sends, const void* buffer, std::size_t count, ncclDataType_t type, int peer,
                          ncclComm_t comm, cudaStream_t stream) {
  const Call call;
  demand(open_group.depth > 0 && type == ncclUint8 && count > 0,
         "only groups of transfers of some bytes are simulated");
  demand(!comm->is_aborted && comm->state != ncclInProgress,
         "a communicator is used before its last call has taken effect, or after its end");
  demand(call->current_gpu() == comm->gpu, "a communicator is used while another GPU is current");
  if (comm->state != ncclSuccess) return comm->state;
  if (peer < 0 || peer >= comm->ranks) return ncclInvalidArgument;
  const auto address = reinterpret_cast<std::uint64_t>(buffer);
  demand(call->find(address) != nullptr && call->find(address)->kind == Block::Kind::device,
         "NCCL is given what is not its own GPU's memory");
  open_group.communicator = comm;
  open_group.queue = call->queue_of(stream);
  open_group.transfers.push_back({sends, peer, address, count, ++comm->counts[sends ? 1 : 0][peer]});
  return ncclSuccess;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

ncclResult_t ncclGetVersion(int* version) {
  *version = version_in(*Call());
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t /*result*/) { return "a simulated failure"; }

const char* ncclGetLastError(ncclComm_t /*comm*/) { return ""; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  const int file = ::memfd_create("simulated-nccl", MFD_CLOEXEC);
  if (file < 0 || ::ftruncate(file, sizeof(World)) != 0) return ncclSystemError;
  // Bytes that are not text, as a real one has.
  std::memset(id, 0xfe, sizeof(*id));
  std::snprintf(id->internal, sizeof(id->internal), "/proc/%d/fd/%d", ::getpid(), file);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank, ncclConfig_t* given) {
  const Call call;
  const ncclConfig_t initial = NCCL_CONFIG_INITIALIZER;
  ncclConfig_t config = initial;
  std::size_t size = 0;
  std::memcpy(&size, given, sizeof(size));
  std::memcpy(&config, given, std::min(size, sizeof(config)));
  demand(config.magic == initial.magic && config.version >= NCCL_VERSION(2, 14, 0), "a config is not initialised");
  demand(config.blocking == 0, "only non-blocking communicators are simulated");
  demand(0 <= rank && rank < ranks && ranks <= kMaxRanks, "there is no rank {} of {}", rank, ranks);
  const int file = ::open(id.internal, O_RDWR | O_CLOEXEC);
  if (file < 0) return ncclSystemError;
  auto* world = static_cast<World*>(::mmap(nullptr, sizeof(World), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
  ::close(file);
  static auto& all = *new std::deque<ncclComm>;
  *comm = &all.emplace_back(ncclComm{world, ranks, rank, call->current_gpu()});
  World::Rank& own = world->ranks[rank];
  demand(!own.has_joined, "rank {} joins twice", rank);
  const char* host = std::getenv("NCCL_HOSTID");
  own.gpu = std::hash<std::string_view>()(host == nullptr ? "" : host) + call->current_gpu();
  std::tie(own.version, own.ranks) = std::pair(version_in(*call), ranks);
  Runtime::unsettled = *comm;
  call->background.emplace_back([&runtime = *call, made = *comm] {
    if (made->starting.queue && !made->is_aborted) made->put_on_stream(runtime);
  });
  own.has_joined = !call->is_faulty("nccl never joins");
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  const Call call;
  demand(!comm->is_aborted, "a communicator is used after its end");
  if (!comm->has_joined) comm->go_on_joining(*call);
  if (comm->starting.queue && comm->state == ncclInProgress && comm->polls_to_go-- == 0) comm->put_on_stream(*call);
  call->tick();
  *state = comm->has_joined && comm->state == ncclInProgress && call->lie == "progress" ? ncclSuccess : comm->state;
  return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* ranks) {
  const Call call;
  demand(!comm->is_aborted && comm->state != ncclInProgress,
         "a communicator is used before its last call has taken effect, or after its end");
  Runtime::unsettled = nullptr;
  *ranks = comm->ranks;
  return comm->state;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  while (Call()->is_faulty("abort blocks")) ::pause();
  if (Call()->is_faulty("slow abort")) ::usleep(50'000);
  const Call call;
  demand(!comm->is_aborted, "a communicator is aborted twice");
  comm->is_aborted = true;
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  ++open_group.depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  const Call call;
  demand(open_group.depth > 0, "a group is ended that was not started");
  ncclComm* comm = open_group.communicator;
  if (--open_group.depth > 0 || comm == nullptr) return ncclSuccess;
  demand(call->queued("collective") == 0, "a transfer overlaps a collective of another communicator");
  Runtime::unsettled = comm;
  comm->starting = std::exchange(open_group, {});
  comm->polls_to_go = call->between(0, 5);
  return comm->state = ncclInProgress;
}

ncclResult_t ncclSend(const void* from, std::size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add_to_group(true, from, count, type, peer, comm, stream);
}

ncclResult_t ncclRecv(void* to, std::size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add_to_group(false, to, count, type, peer, comm, stream);
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
