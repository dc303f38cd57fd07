#include "tests/backends/devices/cuda/simulator/grid.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

#include "backends/devices/cuda/kernels/formula.h"
#include "interface/support/small_floats.h"

namespace reshard::simulator {
namespace {

class SimulatedBlock {
 public:
  SimulatedBlock(Runtime& runtime, int gpu) : runtime_(runtime), gpu_(gpu) {}

  template <class T>
  T& at(cuda::Address address) {
    return *reinterpret_cast<T*>(translate(address, sizeof(T), alignof(T)));
  }

  template <class T>
  void add(cuda::Address address, T term) {
    demand(!runtime_.find(address) || !runtime_.find(address)->is_on_host(), "a kernel adds atomically to host memory");
    at<T>(address) += term;
  }

  /// Threads run one by one here, so none has company.
  [[nodiscard]] static bool pool(cuda::Pending& /*pending*/) { return true; }

  /// As PTX defines dp2a.lo.s32.u32 and dp2a.hi.s32.s32.
  static void dot(cuda::Dot& sums, std::uint32_t halves, cuda::KeyPair keys) {
    for (int index = 0; index < 2; ++index) {
      const auto value = static_cast<std::int16_t>(halves >> 16 * index);
      sums.low += value * static_cast<std::uint8_t>(keys >> 8 * index);
      sums.high += value * static_cast<std::int8_t>(keys >> 8 * (2 + index));
    }
  }

  [[nodiscard]] static std::uint32_t to_half(std::uint32_t bits) {
    demand((bits & 0x7fffffff) <= 0x7f800000,
           "a kernel leaves a NaN to the hardware, which loses its sign and payload");
    return float_to_half(std::bit_cast<float>(bits));
  }

  template <class Action>
  void each_thread(Action action) {
    const auto first = static_cast<std::uint32_t>(runtime_.between(0, cuda::kThreads - 1));
    const auto odd_step = static_cast<std::uint32_t>(runtime_.between(0, cuda::kThreads - 1) | 1);
    for (std::uint32_t turn = 0; turn < cuda::kThreads; ++turn) action((first + turn * odd_step) % cuda::kThreads);
  }

 private:
  [[gnu::noinline]] std::byte* translate(cuda::Address address, std::size_t bytes, std::size_t alignment) {
    if (address % alignment != 0)
      end_with(fmt::format("a kernel's access of {} bytes at {:#x} is misaligned", bytes, address));
    return runtime_.reach(gpu_, address, bytes, "a kernel");
  }

  Runtime& runtime_;
  int gpu_;
};

template <template <class> class WorkerKind = cuda::Worker>
void run_block(SimulatedBlock& block, const cuda::Launch& launch, std::uint32_t number) {
  std::array<cuda::ThreadState, cuda::kThreads> shared{};
  shared.fill({{0x5a5a5a5a, 1, 2, 3}, 4});
  cuda::run_tile<WorkerKind>(block, launch, number, shared.data());
}

void run_block(SimulatedBlock& block, const cuda::FormulaLaunch& making, std::uint32_t number) {
  run_block<cuda::FormulaWorker>(block, making, number);
}

void run_block(SimulatedBlock& block, const cuda::AmaxLaunch& launch, std::uint32_t number) {
  std::array<std::uint32_t, cuda::kThreads> shared{};
  shared.fill(0x5a5a5a5a);
  cuda::amax_block(block, launch, number, shared.data());
}

void run_block(SimulatedBlock& block, const cuda::Scatter& scatter, std::uint32_t number) {
  cuda::run_scatter(block, scatter, number);
}

}  // namespace

void run_grid(Runtime& runtime, int gpu, const cuda::Work& work, std::uint32_t blocks) {
  std::vector<std::uint32_t> order(blocks);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, std::minstd_rand(runtime.between(1, 1 << 30)));
  SimulatedBlock block(runtime, gpu);
  for (const std::uint32_t number : order) std::visit([&](const auto& own) { run_block(block, own, number); }, work);
}

}  // namespace reshard::simulator
