#pragma once

// The kernels' bodies are for nvcc and for the host's compiler alike, so that the tests run that very code.
// A `Machine` is one block of the grid, and gives what only hardware can:
//
//   T& at<T>(Address)         memory, which must be aligned for T
//   void add(Address, T)      an atomic addition
//   bool pool(Pending&)       may add up what several threads have for one partial digest; false if left with none
//   uint32_t to_half(bits)    fp32 to fp16, rounded to nearest even; never given a NaN
//   void dot(Dot&, halves, keys)  adds a word's two signed halves, each times its key of a KeyPair
//   void each_thread(f)       f(thread) on every thread of the block, and then a barrier

#ifdef __CUDACC__
#define RESHARD_HOST_DEVICE __host__ __device__ __forceinline__
#define RESHARD_UNROLLED _Pragma("unroll")
#define RESHARD_NOT_UNROLLED _Pragma("unroll 1")
#else
#define RESHARD_HOST_DEVICE inline
#define RESHARD_UNROLLED
#define RESHARD_NOT_UNROLLED
#endif
