#include "backends/cuda/kernel/body.h"

namespace reshard::cuda {
namespace {

struct Hardware {
  template <class T>
  __device__ T& at(Address address) const {
    return *static_cast<T*>(__cvta_global_to_generic(address));
  }

  __device__ void add(Address address, std::uint32_t term) const { atomicAdd(&at<unsigned>(address), term); }
  __device__ void add(Address address, std::uint64_t term) const { atomicAdd(&at<unsigned long long>(address), term); }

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
  __shared__ Pending shared[kThreads];
  Hardware hardware;
  run_tile(hardware, launch, blockIdx.x, shared);
}

}  // namespace reshard::cuda
