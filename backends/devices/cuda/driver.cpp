#include <atomic>
#include <bit>
#include <map>
#include <mutex>

#include <cuda.h>
#include <fmt/format.h>

#include "backends/devices/cuda/gpu.h"
#include "backends/devices/cuda/library.h"

asm(R"(.pushsection .rodata
.balign 64
.hidden reshard_kernel_image
.globl reshard_kernel_image
reshard_kernel_image: .incbin ")" RESHARD_KERNEL_IMAGE R"("
.popsection)");

extern "C" const char reshard_kernel_image[];

// cuda.h defines many names as their current versions, such as cuMemAlloc_v2, and those are the ones to look up.
#define RESHARD_QUOTE(symbol) #symbol
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define RESHARD_FUNCTION(name) decltype(::name)* name = library.find<decltype(::name)>(RESHARD_QUOTE(name))
#define RESHARD_CALL(name, ...) driver().check(#name, driver().name(__VA_ARGS__))
// The same in a member of CudaGpu, whose context is current for that one call.
#define RESHARD_CALL_HERE(name, ...) (Visit(*this), driver().check(#name, driver().name(__VA_ARGS__)))

namespace reshard::cuda {
namespace {

std::string version_text(int version) { return fmt::format("{}.{}", version / 1000, version % 1000 / 10); }

/// Every function here is in the drivers of CUDA 12.0 and later.
struct Driver {
  Library library{"libcuda.so.1"};
  RESHARD_FUNCTION(cuCtxPopCurrent);
  RESHARD_FUNCTION(cuCtxPushCurrent);
  RESHARD_FUNCTION(cuCtxSynchronize);
  RESHARD_FUNCTION(cuDeviceGet);
  RESHARD_FUNCTION(cuDeviceGetAttribute);
  RESHARD_FUNCTION(cuDeviceGetCount);
  RESHARD_FUNCTION(cuDeviceGetName);
  RESHARD_FUNCTION(cuDeviceGetUuid_v2);
  RESHARD_FUNCTION(cuDevicePrimaryCtxRetain);
  RESHARD_FUNCTION(cuDeviceTotalMem);
  RESHARD_FUNCTION(cuDriverGetVersion);
  RESHARD_FUNCTION(cuEventCreate);
  RESHARD_FUNCTION(cuEventDestroy);
  RESHARD_FUNCTION(cuEventQuery);
  RESHARD_FUNCTION(cuEventRecord);
  RESHARD_FUNCTION(cuGetErrorName);
  RESHARD_FUNCTION(cuGetErrorString);
  RESHARD_FUNCTION(cuInit);
  RESHARD_FUNCTION(cuIpcCloseMemHandle);
  RESHARD_FUNCTION(cuIpcGetMemHandle);
  RESHARD_FUNCTION(cuIpcOpenMemHandle);
  RESHARD_FUNCTION(cuLaunchKernel);
  RESHARD_FUNCTION(cuMemAlloc);
  RESHARD_FUNCTION(cuMemFree);
  RESHARD_FUNCTION(cuMemFreeHost);
  RESHARD_FUNCTION(cuMemGetAddressRange);
  RESHARD_FUNCTION(cuMemHostAlloc);
  RESHARD_FUNCTION(cuMemHostRegister);
  RESHARD_FUNCTION(cuMemHostUnregister);
  RESHARD_FUNCTION(cuMemcpyAsync);
  RESHARD_FUNCTION(cuModuleGetFunction);
  RESHARD_FUNCTION(cuModuleLoadData);
  RESHARD_FUNCTION(cuPointerGetAttributes);
  RESHARD_FUNCTION(cuStreamCreateWithPriority);
  RESHARD_FUNCTION(cuStreamDestroy);
  RESHARD_FUNCTION(cuStreamWaitEvent);
  RESHARD_FUNCTION(cuThreadExchangeStreamCaptureMode);

  Driver() {
    const CUresult result = cuInit(0);
    if (result == CUDA_ERROR_STUB_LIBRARY)
      fail<SystemError>("the libcuda.so.1 that was found is the toolkit's stub, and no driver");
    check("cuInit", result);
  }

  void check(std::string_view call, CUresult result) const {
    if (result == CUDA_SUCCESS) return;
    const char* name = nullptr;
    const char* text = nullptr;
    if (cuGetErrorName(result, &name) != CUDA_SUCCESS || cuGetErrorString(result, &text) != CUDA_SUCCESS) {
      fail<SystemError>("{} failed with CUDA error {}", call, static_cast<int>(result));
    }
    fail<SystemError>("{} failed: {} ({})", call, text, name);
  }
};

const Driver& driver() {
  static const Driver loaded;
  return loaded;
}

CUdeviceptr on_device(const void* address) { return reinterpret_cast<CUdeviceptr>(address); }

CUdevice device_of(int ordinal) {
  CUdevice device = 0;
  RESHARD_CALL(cuDeviceGet, &device, ordinal);
  return device;
}

GpuFacts facts_of(int ordinal) {
  const CUdevice device = device_of(ordinal);
  GpuFacts facts{ordinal, {}, {}};
  std::array<char, 256> name{};
  RESHARD_CALL(cuDeviceGetName, name.data(), static_cast<int>(name.size()), device);
  facts.name = name.data();
  // Unlike the first version, this tells the MIG instances of one GPU apart.
  CUuuid uuid{};
  RESHARD_CALL(cuDeviceGetUuid_v2, &uuid, device);
  facts.uuid = fmt::format("{:02x}", fmt::join(std::bit_cast<std::array<unsigned char, sizeof(uuid)>>(uuid), ""));
  RESHARD_CALL(cuDeviceGetAttribute, &facts.major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
  RESHARD_CALL(cuDeviceGetAttribute, &facts.minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
  RESHARD_CALL(cuDeviceTotalMem, &facts.bytes, device);
  return facts;
}

int gpu_count() {
  int count = 0;
  RESHARD_CALL(cuDeviceGetCount, &count);
  return count;
}

class CudaGpu final : public Gpu {
 public:
  explicit CudaGpu(int ordinal) : facts_(facts_of(ordinal)) {
    if (facts_.major < 8) {
      fail<SystemError>("GPU {} ({}) has compute capability {}.{}, and the kernel needs 8.0 or more", ordinal,
                        facts_.name, facts_.major, facts_.minor);
    }
    if (const int version = driver_version(); version / 1000 < CUDA_VERSION / 1000) {
      fail<SystemError>(
          "the kernel was built with CUDA {}, but the driver runs only CUDA {}; build reshard with an nvcc {}",
          version_text(CUDA_VERSION), version_text(version), version / 1000);
    }
    RESHARD_CALL(cuDevicePrimaryCtxRetain, &context_, device_of(ordinal));
    const Visit visit(*this);
    CUmodule module = nullptr;
    RESHARD_CALL(cuModuleLoadData, &module, reshard_kernel_image);
    // Lazy loading may wait for the whole device. These calls do it now, and not at the first launch.
    for (std::size_t index = 0; index < kernels_.size(); ++index) {
      RESHARD_CALL(cuModuleGetFunction, &kernels_[index], module, kKernelNames[index]);
    }
  }

  [[nodiscard]] const GpuFacts& facts() const override { return facts_; }
  [[nodiscard]] MemoryCalls memory_calls() const override { return {allocations_, imports_}; }

  [[nodiscard]] Allocation allocate(std::size_t bytes) const override {
    if (bytes == 0) return {};
    const Visit visit(*this);
    CUdeviceptr address = 0;
    if (const CUresult result = driver().cuMemAlloc(&address, bytes); result != CUDA_SUCCESS) {
      driver().check(fmt::format("allocating {} bytes on GPU {}", bytes, facts_.ordinal), result);
    }
    ++allocations_;
    return own(address, bytes, driver().cuMemFree);
  }

  [[nodiscard]] Allocation allocate_pinned(std::size_t bytes) const override {
    if (bytes == 0) return {};
    void* address = nullptr;
    RESHARD_CALL_HERE(cuMemHostAlloc, &address, bytes, CU_MEMHOSTALLOC_DEVICEMAP);
    ++allocations_;
    return {{static_cast<std::byte*>(address), bytes}, own(address, driver().cuMemFreeHost)};
  }

  [[nodiscard]] std::shared_ptr<void> pin(Memory memory) const override {
    if (memory.empty()) return nullptr;
    RESHARD_CALL_HERE(cuMemHostRegister, memory.data(), memory.size(), CU_MEMHOSTREGISTER_DEVICEMAP);
    ++allocations_;
    return own(static_cast<void*>(memory.data()), driver().cuMemHostUnregister);
  }

  [[nodiscard]] IpcHandle export_memory(const Allocation& allocation) const override {
    CUipcMemHandle handle{};
    RESHARD_CALL_HERE(cuIpcGetMemHandle, &handle, on_device(allocation.bytes.data()));
    return std::bit_cast<IpcHandle>(handle);
  }

  [[nodiscard]] Allocation import_memory(const IpcHandle& handle, std::size_t bytes) const override {
    CUdeviceptr address = 0;
    RESHARD_CALL_HERE(cuIpcOpenMemHandle, &address, std::bit_cast<CUipcMemHandle>(handle),
                      CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    ++imports_;
    return own(address, bytes, driver().cuIpcCloseMemHandle);
  }

  void finish_all() const override {
    const Visit visit(*this);
    driver().check("cuCtxSynchronize", driver().cuCtxSynchronize());
  }

  [[nodiscard]] OwnedStream make_stream(Priority priority) const override {
    CUstream stream = nullptr;
    RESHARD_CALL_HERE(cuStreamCreateWithPriority, &stream, CU_STREAM_NON_BLOCKING, priority == Priority::high ? -1 : 0);
    return own(stream, driver().cuStreamDestroy);
  }

  [[nodiscard]] Event make_event() const override {
    CUevent event = nullptr;
    RESHARD_CALL_HERE(cuEventCreate, &event, CU_EVENT_DISABLE_TIMING);
    return own(event, driver().cuEventDestroy);
  }

  [[nodiscard]] Region region_of(const std::byte* address) const override {
    const Visit visit(*this);
    unsigned type = 0;
    unsigned managed = 0;
    unsigned mapped = 0;
    int ordinal = 0;
    CUdeviceptr for_kernels = 0;
    CUdeviceptr begin = 0;
    std::size_t bytes = 0;
    std::array attributes{CU_POINTER_ATTRIBUTE_MEMORY_TYPE,    CU_POINTER_ATTRIBUTE_IS_MANAGED,
                          CU_POINTER_ATTRIBUTE_MAPPED,         CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                          CU_POINTER_ATTRIBUTE_DEVICE_POINTER, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                          CU_POINTER_ATTRIBUTE_RANGE_SIZE};
    std::array<void*, attributes.size()> values{&type, &managed, &mapped, &ordinal, &for_kernels, &begin, &bytes};
    // For an address that CUDA does not know, this succeeds and gives zeros.
    RESHARD_CALL(cuPointerGetAttributes, static_cast<unsigned>(attributes.size()), attributes.data(), values.data(),
                 on_device(address));
    if (managed != 0) return {Region::Kind::managed, ordinal, begin, begin + bytes};
    if (type == CU_MEMORYTYPE_DEVICE && mapped != 0) {
      // That range is all that was reserved, which under expandable segments has gaps. This is the part that is mapped.
      const bool is_known = driver().cuMemGetAddressRange(&begin, &bytes, on_device(address)) == CUDA_SUCCESS;
      return {Region::Kind::device, ordinal, is_known ? begin : 0, is_known ? begin + bytes : 0};
    }
    const bool is_pinned = type == CU_MEMORYTYPE_HOST && for_kernels == on_device(address);
    return is_pinned ? Region{Region::Kind::pinned, ordinal, begin, begin + bytes} : Region();
  }

  void record(const Event& event, Stream stream) const override {
    RESHARD_CALL_HERE(cuEventRecord, event.get(), stream);
  }

  [[nodiscard]] bool reached(const Event& event) const override {
    const Visit visit(*this);
    const CUresult result = driver().cuEventQuery(event.get());
    if (result == CUDA_ERROR_NOT_READY) return false;
    driver().check("work on the GPU", result);
    return true;
  }

  void hold_until(Stream stream, const Event& event) const override {
    RESHARD_CALL_HERE(cuStreamWaitEvent, stream, event.get(), CU_EVENT_WAIT_DEFAULT);
  }

  void copy(std::byte* to, ConstMemory from, Stream stream) const override {
    if (from.empty()) return;
    RESHARD_CALL_HERE(cuMemcpyAsync, on_device(to), on_device(from.data()), from.size(), stream);
  }

  void launch(const Work& work, Stream stream) const override {
    const std::uint32_t blocks = std::visit([](const auto& own) { return own.blocks(); }, work);
    if (blocks == 0) return;
    // The driver copies the argument, and does not write to it.
    void* argument = const_cast<void*>(std::visit([](const auto& own) -> const void* { return &own; }, work));
    RESHARD_CALL_HERE(cuLaunchKernel, kernels_[work.index()], blocks, 1, 1, kThreads, 1, 1, 0, stream, &argument,
                      nullptr);
  }

 private:
  [[nodiscard]] int enter() const override {
    RESHARD_CALL(cuCtxPushCurrent, context_);
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    driver().cuThreadExchangeStreamCaptureMode(&mode);
    return mode;
  }

  void leave(int capture_mode) const noexcept override {
    auto mode = static_cast<CUstreamCaptureMode>(capture_mode);
    driver().cuThreadExchangeStreamCaptureMode(&mode);
    CUcontext left = nullptr;
    driver().cuCtxPopCurrent(&left);
  }

  template <class Handle>
  void give_back(Handle handle, CUresult (*release)(Handle)) const noexcept {
    try {
      const Visit visit(*this);
      release(handle);
    } catch (const std::exception&) {
      // The context is lost, or the process is ending.
    }
  }

  template <class Object>
  [[nodiscard]] std::shared_ptr<Object> own(Object* handle, CUresult (*release)(Object*)) const {
    return {handle, [this, release](Object* owned) { give_back(owned, release); }};
  }

  [[nodiscard]] Allocation own(CUdeviceptr address, std::size_t bytes, CUresult (*release)(CUdeviceptr)) const {
    auto* first = reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
    return {{first, bytes}, {first, [this, release](std::byte* owned) { give_back(on_device(owned), release); }}};
  }

  GpuFacts facts_;
  CUcontext context_ = nullptr;
  std::array<CUfunction, kKernelNames.size()> kernels_{};
  mutable std::atomic<std::int64_t> allocations_ = 0;
  mutable std::atomic<std::int64_t> imports_ = 0;
};

}  // namespace

int driver_version() {
  int version = 0;
  RESHARD_CALL(cuDriverGetVersion, &version);
  return version;
}

std::vector<GpuFacts> list_gpus() {
  std::vector<GpuFacts> all(gpu_count());
  for (int ordinal = 0; ordinal < std::ssize(all); ++ordinal) all[ordinal] = facts_of(ordinal);
  return all;
}

const Gpu& open_gpu(int ordinal) {
  // Never destroyed, since memory that a caller holds may be freed as late as the process's exit.
  static auto& opened = *new std::map<int, CudaGpu>;
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (const auto found = opened.find(ordinal); found != opened.end()) return found->second;
  if (const int count = gpu_count(); ordinal < 0 || ordinal >= count) {
    fail("there is no GPU {}: this process sees {}", ordinal, count);
  }
  return opened.try_emplace(ordinal, ordinal).first->second;
}

}  // namespace reshard::cuda
