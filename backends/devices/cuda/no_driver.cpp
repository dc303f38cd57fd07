#include "backends/devices/cuda/gpu.h"
#include "interface/support/fail.h"

namespace reshard::cuda {
namespace {

[[noreturn]] void fail_for_lack_of_cuda() {
  fail("this reshard was built without CUDA; build it again with nvcc on the PATH and RESHARD_CUDA on");
}

}  // namespace

int driver_version() { fail_for_lack_of_cuda(); }

std::vector<GpuFacts> list_gpus() { fail_for_lack_of_cuda(); }

const Gpu& open_gpu(int /*ordinal*/) { fail_for_lack_of_cuda(); }

}  // namespace reshard::cuda
