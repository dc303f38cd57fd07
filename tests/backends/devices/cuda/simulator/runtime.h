#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <random>
#include <set>
#include <string>
#include <vector>

#include <fmt/core.h>

// What the simulated libcuda and libnccl share. They are as unhelpful as their documentation allows:
//
// - Work runs only while its process polls, after a random delay, and each stream on its own.
// - The host cannot touch device memory, and a kernel cannot touch pageable memory, or any outside an allocation.
// - Whatever the documentation calls undefined or forbidden ends the process, with a message and the status 70.
//
// They read CUDA_VISIBLE_DEVICES (of four GPUs), RESHARD_SIMULATED_SEED, and RESHARD_SIMULATED_FAULTS, which is a list
// of the words that is_faulty() is asked about. "slow WORK" makes one kind of work, as in controls.h, run last.

namespace reshard::simulator {

[[noreturn]] void end_with(const std::string& violation);

template <class... Args>
void demand(bool kept, fmt::format_string<Args...> format, Args&&... args) {
  if (!kept) end_with(fmt::format(format, std::forward<Args>(args)...));
}

struct Block {
  enum class Kind { device, imported, pinned, registered };

  Kind kind = Kind::device;
  std::uint64_t address = 0;
  std::size_t bytes = 0;
  int gpu = 0;
  std::byte* backing = nullptr;
  int file = -1;  ///< Once it is shared. Each importer has a lock on it.
  bool is_mapped = true;

  [[nodiscard]] bool is_on_host() const { return kind == Kind::pinned || kind == Kind::registered; }
};

struct Work {
  std::function<bool()> attempt;  ///< Returns whether it has ended.
  int delay = 0;
  std::uint64_t number = 0;  ///< Among all that the process has queued.
  std::string kind = {};
};

struct Queue {
  int gpu = 0;
  int priority = 0;
  std::deque<Work> waiting = {};
  std::uint64_t queued = 0;
  std::uint64_t ended = 0;
  std::string doing = {};   ///< What was last queued, as lie() takes it.
  bool is_awaited = false;  ///< Whether the host has asked after it since its last collective was queued.
};

class Runtime {
 public:
  Runtime();

  [[nodiscard]] bool is_faulty(const std::string& fault) const { return faults_.contains(fault); }
  [[nodiscard]] int between(int low, int high) { return low + static_cast<int>(random_() % (high - low + 1)); }

  /// The GPU of the thread's current context, by its number among all four.
  [[nodiscard]] int current_gpu() const;
  /// Null is the default stream.
  [[nodiscard]] const std::shared_ptr<Queue>& queue_of(void* stream);
  void enqueue(Queue& queue, std::string doing, std::function<bool()> attempt);
  /// How much work of `kind` has yet to end; or of any kind, for "".
  [[nodiscard]] std::int64_t queued(std::string_view kind) const;
  /// Lets a moment pass on every stream.
  void tick();

  [[nodiscard]] Block* find(std::uint64_t address);
  /// Where `bytes` bytes at `address` really are. They must be within reach of `gpu`.
  [[nodiscard]] std::byte* reach(int gpu, std::uint64_t address, std::size_t bytes, const char* who);

  /// For a call that CUDA counts as unsafe during a capture.
  void mind_captures(const char* call) const;

  static thread_local std::vector<int> contexts;
  static thread_local int capture_mode;
  /// The communicator whose last call is still in this thread's variables, as in NCCL before 2.26.
  static thread_local const void* unsettled;

  std::mutex mutex;
  bool is_initialized = false;
  bool has_crashed = false;
  std::vector<int> visible;
  std::map<std::uint64_t, Block> blocks;
  std::map<void*, std::shared_ptr<Queue>> streams;
  std::vector<std::shared_ptr<Queue>> queues;  ///< Those of destroyed streams too, while they have work.
  std::map<std::string, std::int64_t, std::less<>> counts;
  std::string lie;
  std::vector<std::function<void()>> background;  ///< What other threads would get on with while the host is blocked.
  std::int64_t (*count_allocations)() = nullptr;

 private:
  std::set<std::string> faults_;
  std::mt19937 random_;
  std::map<int, std::shared_ptr<Queue>> default_queues_;
  std::uint64_t queued_ = 0;
  std::int64_t quiet_ticks_ = 0;
};

/// The runtime, locked for one call into it.
class Call {
 public:
  Call();
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call();

  Runtime* operator->() const { return &runtime_; }
  Runtime& operator*() const { return runtime_; }

  /// Blocks, as a synchronous call does.
  void finish(Queue& queue);

 private:
  Runtime& runtime_;
  std::unique_lock<std::mutex> lock_;
  std::int64_t allocations_before_;
};

}  // namespace reshard::simulator
