#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include <reshard/sink.h>
#include <reshard/stream.h>

#include "backends/devices/cuda/kernels/scatter.h"
#include "backends/devices/cuda/kernels/table.h"
#include "interface/device.h"
#include "interface/support/deadline.h"

struct CUevent_st;

// All that reshard asks of CUDA. driver.cpp has the only calls into it, and loads the driver when it is first needed.

namespace reshard::cuda {

using OwnedStream = std::shared_ptr<CUstream_st>;
using Event = std::shared_ptr<CUevent_st>;
using IpcHandle = std::array<unsigned char, 64>;

[[nodiscard]] inline Address address_of(const void* pointer) { return reinterpret_cast<Address>(pointer); }

/// The one argument of some kernel. Each says how many blocks() it takes, of kThreads threads.
using Work = std::variant<Launch, Scatter, FormulaLaunch, AmaxLaunch>;

constexpr std::array<const char*, std::variant_size_v<Work>> kKernelNames{"reshard_copy", "reshard_scatter",
                                                                          "reshard_make", "reshard_amax"};

struct GpuFacts {
  int ordinal = 0;
  std::string name;
  std::string uuid;  ///< The same in every process, which the ordinal is not.
  int major = 0;     ///< Of its compute capability.
  int minor = 0;
  std::size_t bytes = 0;
};

/// A stretch of addresses that are all of one kind.
struct Region {
  enum class Kind {
    unknown,  ///< To CUDA: pageable memory, or none.
    pinned,   ///< On the host, and open to kernels at the same address.
    managed,
    device,
  };

  Kind kind = Kind::unknown;
  int ordinal = 0;  ///< Of a device's.
  std::uintptr_t begin = 0;
  std::uintptr_t end = 0;

  [[nodiscard]] bool is_on_gpu() const { return kind == Kind::device || kind == Kind::managed; }
  [[nodiscard]] bool holds(const std::byte* first, std::size_t bytes = 1) const {
    const auto address = reinterpret_cast<std::uintptr_t>(first);
    return begin <= address && address + bytes <= end;
  }
};

/// How often this process has taken memory for a GPU, whether or not it still has it.
struct MemoryCalls {
  std::int64_t allocations = 0;  ///< On the device, or pinned.
  std::int64_t imports = 0;
};

/// One GPU's primary context, which PyTorch and every other user of the CUDA runtime share. No call changes which
/// device is current for its caller. Failures are SystemErrors that name the call.
class Gpu {
 public:
  /// Makes this the thread's current GPU while it lives, as NCCL needs. Meanwhile the thread's calls do not break
  /// a graph that another thread is capturing.
  class Visit {
   public:
    explicit Visit(const Gpu& gpu) : gpu_(gpu), capture_mode_(gpu.enter()) {}
    Visit(const Visit&) = delete;
    Visit& operator=(const Visit&) = delete;
    ~Visit() { gpu_.leave(capture_mode_); }

   private:
    const Gpu& gpu_;
    int capture_mode_;
  };

  enum class Priority { normal, high };

  virtual ~Gpu() = default;

  [[nodiscard]] virtual const GpuFacts& facts() const = 0;
  [[nodiscard]] virtual MemoryCalls memory_calls() const = 0;

  // These, and freeing what they return, may wait for the whole device. Sizes may be 0.

  [[nodiscard]] virtual Allocation allocate(std::size_t bytes) const = 0;
  /// Host memory that kernels reach at the same address.
  [[nodiscard]] virtual Allocation allocate_pinned(std::size_t bytes) const = 0;
  /// Makes `memory` pinned, for as long as the result lives.
  [[nodiscard]] virtual std::shared_ptr<void> pin(Memory memory) const = 0;
  /// `allocation` is the whole of one from allocate().
  [[nodiscard]] virtual IpcHandle export_memory(const Allocation& allocation) const = 0;
  [[nodiscard]] virtual Allocation import_memory(const IpcHandle& handle, std::size_t bytes) const = 0;
  /// Waits for every stream of this process.
  virtual void finish_all() const = 0;

  /// It is not ordered with the default stream.
  [[nodiscard]] virtual OwnedStream make_stream(Priority priority = Priority::normal) const = 0;
  [[nodiscard]] virtual Event make_event() const = 0;

  // These neither wait nor allocate.

  [[nodiscard]] virtual Region region_of(const std::byte* address) const = 0;
  virtual void record(const Event& event, Stream stream) const = 0;
  /// Whether all is done that was on the stream when `event` was last recorded.
  [[nodiscard]] virtual bool reached(const Event& event) const = 0;
  virtual void hold_until(Stream stream, const Event& event) const = 0;
  /// Either end may be anywhere. It may block if one is pageable.
  virtual void copy(std::byte* to, ConstMemory from, Stream stream) const = 0;
  virtual void launch(const Work& work, Stream stream) const = 0;

  /// Returns once the work that is now on `stream` is done. In an update it must be given an event, or it makes one.
  void finish(Stream stream, const Event& event) const {
    record(event, stream);
    for (Backoff backoff; !reached(event);) backoff.pause();
  }
  void finish(Stream stream) const { finish(stream, make_event()); }

 private:
  /// Returns the thread's capture mode, for leave() to put back.
  [[nodiscard]] virtual int enter() const = 0;
  virtual void leave(int capture_mode) const noexcept = 0;
};

// Each of these throws InputError if this build has no CUDA, and SystemError if there is no driver that works.

/// Such as 13000 for a driver that runs CUDA 13.0.
[[nodiscard]] int driver_version();
/// The visible GPUs. It makes no context.
[[nodiscard]] std::vector<GpuFacts> list_gpus();
/// Loads the kernel at the first call for `ordinal`. The result lasts as long as the process.
[[nodiscard]] const Gpu& open_gpu(int ordinal);

}  // namespace reshard::cuda
