#include "backends/devices/cuda/kernels/copy.h"
#include "backends/devices/cuda/kernels/formula.h"
#include "backends/devices/cuda/kernels/scatter.h"

namespace reshard::cuda {
namespace {

struct Hardware {
  template <class T>
  __device__ T& at(Address address) const {
    return *static_cast<T*>(__cvta_global_to_generic(address));
  }

  __device__ void add(Address address, std::uint32_t term) const { atomicAdd(&at<unsigned>(address), term); }
  __device__ void add(Address address, std::uint64_t term) const { atomicAdd(&at<unsigned long long>(address), term); }

  __device__ bool pool(Pending& pending) const {
    const unsigned peers = __match_any_sync(__activemask(), pending.partial);
    pending = {pending.partial, __reduce_add_sync(peers, pending.high), __reduce_add_sync(peers, pending.low),
               __reduce_add_sync(peers, pending.elements)};
    return threadIdx.x % kWarp == __ffs(peers) - 1;
  }

  __device__ void dot(Dot& sums, std::uint32_t halves, KeyPair keys) const {
    asm("dp2a.lo.s32.u32 %0, %1, %2, %0;" : "+r"(sums.low) : "r"(halves), "r"(keys));
    asm("dp2a.hi.s32.s32 %0, %1, %2, %0;" : "+r"(sums.high) : "r"(halves), "r"(keys));
  }

  __device__ std::uint32_t to_half(std::uint32_t bits) const {
    std::uint16_t half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(__uint_as_float(bits)));
    return half;
  }

  template <class Action>
  __device__ __forceinline__ void each_thread(Action action) const {
    action(threadIdx.x);
    __syncthreads();
  }
};

}  // namespace

// Three blocks keep 48 KiB of loads in flight on a multiprocessor, and leave each thread 80 registers.
extern "C" __global__ void __launch_bounds__(kThreads, 3) reshard_copy(const Launch launch) {
  __shared__ ThreadState shared[kThreads];
  Hardware hardware;
  run_tile(hardware, launch, blockIdx.x, shared);
}

extern "C" __global__ void __launch_bounds__(kThreads) reshard_scatter(const Scatter scatter) {
  Hardware hardware;
  run_scatter(hardware, scatter, blockIdx.x);
}

// This one needs more registers.
extern "C" __global__ void __launch_bounds__(kThreads, 2) reshard_make(const FormulaLaunch launch) {
  __shared__ ThreadState shared[kThreads];
  Hardware hardware;
  run_tile<FormulaWorker>(hardware, launch, blockIdx.x, shared);
}

extern "C" __global__ void __launch_bounds__(kThreads, 3) reshard_amax(const AmaxLaunch launch) {
  __shared__ std::uint32_t shared[kThreads];
  Hardware hardware;
  amax_block(hardware, launch, blockIdx.x, shared);
}

}  // namespace reshard::cuda
