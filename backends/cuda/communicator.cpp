#include "backends/cuda/communicator.h"

#include <cstdlib>
#include <future>
#include <thread>
#include <utility>

#include "backends/cuda/library.h"

namespace reshard::cuda {
namespace {

// The first release in which non-blocking sends and receives, and aborting them, are in wide use.
constexpr int kOldestNccl = 21800;
constexpr std::chrono::seconds kAbortPatience{10};

std::string nccl_text(int version) {
  return fmt::format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

struct Nccl {
  Library library{"libnccl.so.2"};
  nccl::GetVersion* get_version = library.find<nccl::GetVersion>("ncclGetVersion");
  nccl::GetUniqueId* get_unique_id = library.find<nccl::GetUniqueId>("ncclGetUniqueId");
  nccl::GetErrorString* error_string = library.find<nccl::GetErrorString>("ncclGetErrorString");
  nccl::GetLastError* last_error = library.find<nccl::GetLastError>("ncclGetLastError");
  nccl::CommInitRankConfig* join = library.find<nccl::CommInitRankConfig>("ncclCommInitRankConfig");
  nccl::CommGetAsyncError* state = library.find<nccl::CommGetAsyncError>("ncclCommGetAsyncError");
  nccl::CommAbort* abort = library.find<nccl::CommAbort>("ncclCommAbort");
  nccl::Group* group_start = library.find<nccl::Group>("ncclGroupStart");
  nccl::Group* group_end = library.find<nccl::Group>("ncclGroupEnd");
  nccl::Send* send = library.find<nccl::Send>("ncclSend");
  nccl::Recv* receive = library.find<nccl::Recv>("ncclRecv");
};

const Nccl& loaded_nccl() {
  static const Nccl loaded;
  return loaded;
}

bool is_fine(nccl::Result result) { return result == nccl::Result::success || result == nccl::Result::in_progress; }

void check_nccl(std::string_view doing, nccl::Result result, ncclComm* communicator = nullptr) {
  if (is_fine(result)) return;
  const std::string_view detail = loaded_nccl().last_error(communicator);
  fail<SystemError>("NCCL failed while {}: {}{}{}", doing, loaded_nccl().error_string(result),
                    detail.empty() ? "" : "; ", detail);
}

}  // namespace

std::string nccl_version() {
  int version = 0;
  check_nccl("giving its version", loaded_nccl().get_version(&version));
  if (version < kOldestNccl)
    fail<SystemError>("NCCL is {}, and {} or later is needed", nccl_text(version), nccl_text(kOldestNccl));
  if (const char* blocking = std::getenv("NCCL_COMM_BLOCKING"); blocking != nullptr && std::atoi(blocking) == 1) {
    fail<SystemError>("NCCL_COMM_BLOCKING is set, so NCCL could wait for good for a process that has died");
  }
  return nccl_text(version);
}

nccl::Id make_nccl_id(const Gpu& gpu) {
  const Gpu::Visit visit(gpu);
  nccl::Id id;
  check_nccl("making an id", loaded_nccl().get_unique_id(&id));
  return id;
}

Communicator::Communicator(const Gpu& gpu, const nccl::Id& id, int ranks, int rank)
    : gpu_(gpu), stream_(gpu.make_stream(Gpu::Priority::high)) {
  const Gpu::Visit visit(gpu);
  nccl::Config config;
  try {
    check("joining a communicator", loaded_nccl().join(&handle_, ranks, id, rank, &config));
  } catch (...) {
    abort(nullptr);
    throw;
  }
}

void Communicator::check(std::string_view doing, nccl::Result result) const { check_nccl(doing, result, handle_); }

bool Communicator::is_ready() const {
  if (handle_ == nullptr) fail<SystemError>("the NCCL communicator has been aborted");
  const Gpu::Visit visit(gpu_);
  nccl::Result state = nccl::Result::success;
  check("giving its state", loaded_nccl().state(handle_, &state));
  check("working in the background", state);
  return state == nccl::Result::success;
}

void Communicator::start(std::span<const Transfer> transfers) {
  const Nccl& nccl = loaded_nccl();
  const Gpu::Visit visit(gpu_);
  check("starting a group", nccl.group_start());
  nccl::Result result = nccl::Result::success;
  for (const auto& [way, rank, bytes] : transfers) {
    if (!is_fine(result)) break;
    result = way == Transfer::Way::send
                 ? nccl.send(bytes.data(), bytes.size(), nccl::Type::bytes, rank, handle_, stream())
                 : nccl.receive(bytes.data(), bytes.size(), nccl::Type::bytes, rank, handle_, stream());
  }
  // A group that is left open would swallow the next calls of whoever else uses NCCL on this thread.
  const nccl::Result ended = nccl.group_end();
  check("adding to a group", result);
  check("ending a group", ended);
}

void Communicator::abort(std::shared_ptr<void> buffers) noexcept {
  if (handle_ == nullptr) return;
  // Owned by no scope, so that they are kept for good if there can be no thread.
  auto* kept = new (std::nothrow) std::shared_ptr<void>(std::move(buffers));
  try {
    std::promise<void> ended;
    const std::future<void> end = ended.get_future();
    std::thread thread([&gpu = gpu_, handle = std::exchange(handle_, nullptr), stream = stream_, kept,
                        ended = std::move(ended)]() mutable {
      try {
        const Gpu::Visit visit(gpu);
        loaded_nccl().abort(handle);
        gpu.finish(stream.get());
      } catch (const std::exception&) {
        // A GPU that reports an error has stopped.
      }
      delete kept;
      ended.set_value();
    });
    end.wait_for(kAbortPatience) == std::future_status::ready ? thread.join() : thread.detach();
  } catch (const std::exception&) {
  }
}

}  // namespace reshard::cuda
