#include "backends/transports/nccl/communicator.h"

#include <algorithm>
#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <utility>

#include "backends/devices/cuda/library.h"

namespace reshard::cuda {
namespace {

// The first release that reports a network's failure to whoever polls.
constexpr int kOldestNccl = 21900;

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
  nccl::CommCount* count = library.find<nccl::CommCount>("ncclCommCount");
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

/// With the watchdog, which may outlive its Communicator.
struct Communicator::Shared {
  OwnedStream stream;
  std::mutex mutex;  // No thread may be in a call to NCCL when another aborts.
  std::condition_variable changed;
  ncclComm* handle = nullptr;
  Deadline deadline = Deadline::max();
  bool is_given_up = false;  // So nothing more will be put on the stream.
  bool has_ended = false;
  std::shared_ptr<void> buffers;

  [[nodiscard]] ncclComm* live_handle() const {
    if (handle == nullptr) fail<SystemError>("the NCCL communicator has been aborted");
    return handle;
  }
};

Communicator::Communicator(const Gpu& gpu, const nccl::Id& id, int ranks, int rank)
    : gpu_(gpu), shared_(std::make_shared<Shared>()) {
  shared_->stream = gpu.make_stream(Gpu::Priority::high);
  watchdog_ = std::thread(keep_watch, std::cref(gpu), shared_);
  try {
    const std::lock_guard lock(shared_->mutex);
    const Gpu::Visit visit(gpu);
    nccl::Config config;
    check_nccl("joining a communicator", loaded_nccl().join(&shared_->handle, ranks, id, rank, &config));
  } catch (...) {
    abort(nullptr);
    throw;
  }
}

Stream Communicator::stream() const { return shared_->stream.get(); }

bool Communicator::is_ready() {
  const Nccl& nccl = loaded_nccl();
  const std::lock_guard lock(shared_->mutex);
  ncclComm* const handle = shared_->live_handle();
  const Gpu::Visit visit(gpu_);
  nccl::Result state = nccl::Result::success;
  check_nccl("giving its state", nccl.state(handle, &state), handle);
  check_nccl("working in the background", state, handle);
  if (state != nccl::Result::success) return false;
  // Before 2.26, a call that ended in the background stays in its thread's variables until the communicator is next
  // used. That would crash the trainer's next collective on this thread, or us once the thread had ended.
  if (int ranks = 0; !std::exchange(is_settled_, true)) check_nccl("ending a call", nccl.count(handle, &ranks), handle);
  return true;
}

void Communicator::start(std::span<const Transfer> transfers) {
  const Nccl& nccl = loaded_nccl();
  const std::lock_guard lock(shared_->mutex);
  ncclComm* const handle = shared_->live_handle();
  const Gpu::Visit visit(gpu_);
  is_settled_ = false;
  check_nccl("starting a group", nccl.group_start(), handle);
  nccl::Result result = nccl::Result::success;
  for (const auto& [way, rank, bytes] : transfers) {
    if (!is_fine(result)) break;
    result = way == Transfer::Way::send
                 ? nccl.send(bytes.data(), bytes.size(), nccl::Type::bytes, rank, handle, stream())
                 : nccl.receive(bytes.data(), bytes.size(), nccl::Type::bytes, rank, handle, stream());
  }
  // A group that is left open would take in the next calls of whoever else uses NCCL on this thread.
  const nccl::Result ended = nccl.group_end();
  check_nccl("adding to a group", result, handle);
  check_nccl("ending a group", ended, handle);
}

void Communicator::expire_at(Deadline deadline) {
  const std::lock_guard lock(shared_->mutex);
  shared_->deadline = deadline;
  shared_->changed.notify_all();
}

void Communicator::abort(std::shared_ptr<void> buffers, Seconds timeout) noexcept {
  if (!watchdog_.joinable()) return;
  std::unique_lock lock(shared_->mutex);
  shared_->buffers = std::move(buffers);
  shared_->is_given_up = true;
  shared_->changed.notify_all();
  const bool has_ended = shared_->changed.wait_for(lock, timeout, [&] { return shared_->has_ended; });
  lock.unlock();
  has_ended ? watchdog_.join() : watchdog_.detach();
}

void Communicator::keep_watch(const Gpu& gpu, const std::shared_ptr<Shared>& shared) {
  std::unique_lock lock(shared->mutex);
  const auto unlocked = [&](auto action) {
    lock.unlock();
    try {
      const Gpu::Visit visit(gpu);
      action();
    } catch (const std::exception&) {
      // A GPU that reports an error has stopped.
    }
    lock.lock();
  };
  while (!shared->is_given_up && Clock::now() < shared->deadline) {
    // Some builds of the standard library overflow on the last time there is, and return at once.
    shared->changed.wait_until(lock, Deadline(std::min(shared->deadline, after(std::chrono::hours(1)))));
  }
  if (ncclComm* const handle = std::exchange(shared->handle, nullptr)) unlocked([&] { loaded_nccl().abort(handle); });
  shared->changed.wait(lock, [&] { return shared->is_given_up; });
  unlocked([&] {
    gpu.finish(shared->stream.get());
    shared->buffers.reset();
  });
  shared->has_ended = true;
  shared->changed.notify_all();
}

}  // namespace reshard::cuda
