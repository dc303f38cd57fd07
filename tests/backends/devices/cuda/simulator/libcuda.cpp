// The driver's functions that reshard calls, under the declarations of the real cuda.h.

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <new>
#include <span>
#include <utility>

#include <cuda.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tests/backends/devices/cuda/simulator/grid.h"

using namespace reshard::simulator;

struct CUctx_st {
  int gpu;
};

struct CUevent_st {
  int gpu = 0;
  std::shared_ptr<Queue> queue = {};  // What it has captured.
  std::uint64_t count = 0;
  std::string after = {};
};

struct CUfunc_st {
  int gpu;
  std::size_t index;  // In Work.
};

namespace {

constexpr std::size_t kGpuBytes = std::size_t{80} << 30;
constexpr std::size_t kLargeBytes = std::size_t{16} << 20;
constexpr std::align_val_t kAllocationAlignment{256};

std::array<CUctx_st, 4> contexts{{{0}, {1}, {2}, {3}}};
std::array<std::array<CUfunc_st, reshard::cuda::kKernelNames.size()>, 4> kernels{};

struct Handle {
  int process;
  int file;
  std::uint64_t inode;
  std::uint64_t bytes;
  int gpu;
  std::array<char, 36> spare;
};

template <class T = std::byte>
T* pointer_to(std::uint64_t address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
}

std::byte* map(std::size_t bytes, int protection, int file = -1) {
  void* address =
      ::mmap(nullptr, bytes, protection, file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE : MAP_SHARED, file, 0);
  demand(address != MAP_FAILED, "the simulator cannot map {} bytes", bytes);
  return static_cast<std::byte*>(address);
}

/// Small ones come from the heap, for AddressSanitizer to watch, and are not zeros.
std::byte* make_backing(std::size_t bytes) {
  if (bytes >= kLargeBytes) return map(bytes, PROT_READ | PROT_WRITE);
  auto* backing = static_cast<std::byte*>(::operator new(bytes, kAllocationAlignment));
  std::memset(backing, 0xa5, std::min<std::size_t>(bytes, 1 << 20));
  return backing;
}

void drop_backing(const Block& block) {
  if (block.file >= 0 || block.bytes >= kLargeBytes) {
    ::munmap(block.backing, block.bytes);
  } else {
    ::operator delete(block.backing, kAllocationAlignment);
  }
}

/// Addresses with nothing behind them, which are never used again.
std::uint64_t add_device_block(Runtime& runtime, Block block) {
  block.address = reinterpret_cast<std::uint64_t>(map(block.bytes + 1, PROT_NONE));
  runtime.blocks[block.address] = block;
  return block.address;
}

Block& block_at(Runtime& runtime, std::uint64_t address, Block::Kind kind, const char* call) {
  static_cast<void>(runtime.current_gpu());
  const auto found = runtime.blocks.find(address);
  demand(found != runtime.blocks.end() && found->second.kind == kind,
         "{} is given what is not the start of one of its own", call);
  return found->second;
}

template <std::size_t kIndex = 0>
reshard::cuda::Work work_at(const void* argument, std::size_t index) {
  if constexpr (kIndex + 1 < reshard::cuda::kKernelNames.size()) {
    if (index != kIndex) return work_at<kIndex + 1>(argument, index);
  }
  return *static_cast<const std::variant_alternative_t<kIndex, reshard::cuda::Work>*>(argument);
}

std::string kind_of(Runtime& runtime, int gpu, const reshard::cuda::Work& work) {
  if (work.index() > 0) return reshard::cuda::kKernelNames.at(work.index());
  const auto& launch = std::get<reshard::cuda::Launch>(work);
  if (launch.pinned != 0) return "bounce";
  if (launch.bucket == 0) return "local";
  const auto* entry = reinterpret_cast<const reshard::cuda::Entry*>(
      runtime.reach(gpu, launch.entries, sizeof(reshard::cuda::Entry), "a kernel"));
  return entry->copy.from.buffer == reshard::Copy::kBucket ? "unpack" : "pack";
}

CUresult with_device(CUdevice device, const std::function<void(int gpu)>& action) {
  const Call call;
  if (!call->is_initialized) return CUDA_ERROR_NOT_INITIALIZED;
  if (device < 0 || device >= std::ssize(call->visible)) return CUDA_ERROR_INVALID_DEVICE;
  action(call->visible[device]);
  return CUDA_SUCCESS;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

CUresult cuInit(unsigned flags) {
  const Call call;
  demand(flags == 0, "cuInit takes no flags");
  if (call->is_faulty("stub")) return CUDA_ERROR_STUB_LIBRARY;
  call->is_initialized = !call->visible.empty();
  return call->is_initialized ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDriverGetVersion(int* version) {
  *version = Call()->is_faulty("old driver") ? CUDA_VERSION - 1000 : CUDA_VERSION;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char** name) {
  static const std::map<CUresult, const char*> kNames{{CUDA_ERROR_ILLEGAL_ADDRESS, "CUDA_ERROR_ILLEGAL_ADDRESS"},
                                                      {CUDA_ERROR_NO_DEVICE, "CUDA_ERROR_NO_DEVICE"},
                                                      {CUDA_ERROR_NOT_PERMITTED, "CUDA_ERROR_NOT_PERMITTED"},
                                                      {CUDA_ERROR_OUT_OF_MEMORY, "CUDA_ERROR_OUT_OF_MEMORY"}};
  const auto found = kNames.find(error);
  *name = found == kNames.end() ? nullptr : found->second;
  return *name == nullptr ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult /*error*/, const char** text) {
  *text = "a simulated failure";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  *count = static_cast<int>(Call()->visible.size());
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return with_device(ordinal, [&](int) { *device = ordinal; });
}

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
  return with_device(device, [&](int) { std::snprintf(name, length, "Simulated GPU"); });
}

CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice device) {
  return with_device(device, [&](int gpu) { std::memset(uuid, 0xa0 + gpu, sizeof(*uuid)); });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  const bool is_major = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
  demand(is_major || attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, "an attribute is not simulated");
  const int major = Call()->is_faulty("old gpu") ? 7 : 9;
  return with_device(device, [&](int) { *value = is_major ? major : 0; });
}

CUresult cuDeviceTotalMem(std::size_t* bytes, CUdevice device) {
  return with_device(device, [&](int) { *bytes = kGpuBytes; });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return with_device(device, [&](int gpu) { *context = &contexts.at(gpu); });
}

CUresult cuCtxPushCurrent(CUcontext context) {
  const Call call;
  Runtime::contexts.push_back(context->gpu);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  *context = &contexts.at(Call()->current_gpu());
  Runtime::contexts.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  *mode = static_cast<CUstreamCaptureMode>(std::exchange(Runtime::capture_mode, *mode));
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  const Call call;
  constexpr std::uint32_t kFatbinMagic = 0xba55ed50;
  demand(*static_cast<const std::uint32_t*>(image) == kFatbinMagic, "a module's image is not a fatbin");
  ++call->counts["device waits"];
  *module = static_cast<CUmodule>(const_cast<void*>(image));
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  const auto* image = reinterpret_cast<const char*>(module);
  const std::string_view contents(image + 16, *reinterpret_cast<const std::uint64_t*>(image + 8));
  if (contents.find(fmt::format(".entry {}(", name)) == std::string_view::npos) return CUDA_ERROR_NOT_FOUND;
  const auto& names = reshard::cuda::kKernelNames;
  const auto index = static_cast<std::size_t>(std::ranges::find(names, std::string_view(name)) - names.begin());
  const Call call;
  *function = &(kernels.at(call->current_gpu()).at(index) = {call->current_gpu(), index});
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, std::size_t bytes) {
  const Call call;
  call->mind_captures("cuMemAlloc");
  if (bytes == 0) return CUDA_ERROR_INVALID_VALUE;
  ++call->counts["device waits"];
  if (call->counts["device bytes"] + bytes > kGpuBytes) return CUDA_ERROR_OUT_OF_MEMORY;
  call->counts["device bytes"] += static_cast<std::int64_t>(bytes);
  *address = add_device_block(*call, {.bytes = bytes, .gpu = call->current_gpu(), .backing = make_backing(bytes)});
  return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
  const Call call;
  call->mind_captures("cuMemFree");
  const Block& block = block_at(*call, address, Block::Kind::device, "cuMemFree");
  demand(block.file < 0 || ::flock(block.file, LOCK_EX | LOCK_NB) == 0,
         "memory is freed while another process has it open");
  ++call->counts["device waits"];
  call->counts["device bytes"] -= static_cast<std::int64_t>(block.bytes);
  drop_backing(block);
  if (block.file >= 0) ::close(block.file);
  call->blocks.erase(address);
  return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void** address, std::size_t bytes, unsigned flags) {
  const Call call;
  call->mind_captures("cuMemHostAlloc");
  demand(bytes > 0 && (flags & CU_MEMHOSTALLOC_WRITECOMBINED) == 0,
         "cuMemHostAlloc is given no size, or write-combining");
  ++call->counts["device waits"];
  call->counts["pinned bytes"] += static_cast<std::int64_t>(bytes);
  std::byte* backing = make_backing(bytes);
  const auto number = reinterpret_cast<std::uint64_t>(*address = backing);
  call->blocks[number] = {Block::Kind::pinned, number, bytes, call->current_gpu(), backing};
  return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void* address) {
  const Call call;
  call->mind_captures("cuMemFreeHost");
  const Block block = block_at(*call, reinterpret_cast<std::uint64_t>(address), Block::Kind::pinned, "cuMemFreeHost");
  ++call->counts["device waits"];
  call->counts["pinned bytes"] -= static_cast<std::int64_t>(block.bytes);
  drop_backing(block);
  call->blocks.erase(block.address);
  return CUDA_SUCCESS;
}

CUresult cuMemHostRegister(void* address, std::size_t bytes, unsigned /*flags*/) {
  const Call call;
  const auto number = reinterpret_cast<std::uint64_t>(address);
  if (bytes == 0) return CUDA_ERROR_INVALID_VALUE;
  if (call->find(number) != nullptr || call->find(number + bytes - 1) != nullptr)
    return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
  ++call->counts["device waits"];
  call->counts["pinned bytes"] += static_cast<std::int64_t>(bytes);
  call->blocks[number] = {Block::Kind::registered, number, bytes, call->current_gpu(), pointer_to(number)};
  return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void* address) {
  const Call call;
  const Block block =
      block_at(*call, reinterpret_cast<std::uint64_t>(address), Block::Kind::registered, "cuMemHostUnregister");
  demand(::msync(pointer_to(block.address / 4096 * 4096), 1, MS_ASYNC) == 0,
         "memory was unmapped while it was registered");
  call->counts["pinned bytes"] -= static_cast<std::int64_t>(block.bytes);
  call->blocks.erase(block.address);
  return CUDA_SUCCESS;
}

CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr address) {
  const Call call;
  Block& block = block_at(*call, address, Block::Kind::device, "cuIpcGetMemHandle");
  demand(block.bytes % (2 << 20) == 0, "sharing {} bytes also shares their neighbours in a block of 2 MiB",
         block.bytes);
  if (call->is_faulty("no ipc export")) return CUDA_ERROR_NOT_PERMITTED;
  if (block.file < 0) {
    const int file = ::memfd_create("simulated-gpu", MFD_CLOEXEC);
    demand(file >= 0 && ::ftruncate(file, static_cast<off_t>(block.bytes)) == 0, "the simulator cannot share memory");
    std::byte* shared = map(block.bytes, PROT_READ | PROT_WRITE, file);
    std::memcpy(shared, block.backing, block.bytes);
    drop_backing(block);
    block.backing = shared;
    block.file = file;
  }
  struct stat status {};
  ::fstat(block.file, &status);
  *handle = std::bit_cast<CUipcMemHandle>(Handle{::getpid(), block.file, status.st_ino, block.bytes, block.gpu, {}});
  return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr* address, CUipcMemHandle opaque, unsigned flags) {
  const Call call;
  const auto handle = std::bit_cast<Handle>(opaque);
  demand(flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, "cuIpcOpenMemHandle needs its one flag");
  if (handle.process == ::getpid()) return CUDA_ERROR_INVALID_CONTEXT;
  if (call->is_faulty("no ipc import")) return CUDA_ERROR_NOT_PERMITTED;
  if (call->is_faulty("no peer access") && handle.gpu != call->current_gpu()) return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
  const int file = ::open(fmt::format("/proc/{}/fd/{}", handle.process, handle.file).c_str(), O_RDWR | O_CLOEXEC);
  struct stat status {};
  if (file < 0 || ::fstat(file, &status) != 0 || status.st_ino != handle.inode ||
      ::flock(file, LOCK_SH | LOCK_NB) != 0) {
    ::close(file);
    return CUDA_ERROR_INVALID_HANDLE;
  }
  ++call->counts["ipc opens"];
  ++call->counts["device waits"];
  *address = add_device_block(*call, {Block::Kind::imported, 0, handle.bytes, call->current_gpu(),
                                      map(handle.bytes, PROT_READ | PROT_WRITE, file), file});
  return CUDA_SUCCESS;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
  const Call call;
  if (call->is_faulty("slow close")) ::usleep(200'000);
  const Block& block = block_at(*call, address, Block::Kind::imported, "cuIpcCloseMemHandle");
  drop_backing(block);
  ::close(block.file);
  call->blocks.erase(address);
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** values, CUdeviceptr address) {
  const Call call;
  const Block* block = call->find(address);
  ++call->counts["pointer queries"];
  for (unsigned index = 0; index < count; ++index) {
    const auto give = [&](auto value) { *static_cast<decltype(value)*>(values[index]) = block == nullptr ? 0 : value; };
    const Block known = block == nullptr ? Block() : *block;
    switch (attributes[index]) {
      case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
        give(unsigned{known.is_on_host() ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE});
        break;
      case CU_POINTER_ATTRIBUTE_IS_MANAGED:
        give(0U);
        break;
      case CU_POINTER_ATTRIBUTE_MAPPED:
        give(known.is_mapped);
        break;
      case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
        give(static_cast<int>(std::ranges::find(call->visible, known.gpu) - call->visible.begin()));
        break;
      case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
        give(address);
        break;
      case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
        // As though all device memory lay in one reservation.
        give(CUdeviceptr{known.is_on_host() ? known.address : 1});
        break;
      case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
        give(known.is_on_host() ? known.bytes : std::size_t{1} << 62);
        break;
      default:
        end_with("a pointer's attribute is not simulated");
    }
  }
  return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange(CUdeviceptr* base, std::size_t* bytes, CUdeviceptr address) {
  const Call call;
  const Block* block = call->find(address);
  if (block == nullptr || !block->is_mapped) return CUDA_ERROR_NOT_FOUND;
  *base = block->address;
  *bytes = block->bytes;
  return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() {
  Call call;
  for (const std::function<void()>& job : call->background) job();
  for (const std::shared_ptr<Queue>& queue : std::vector(call->queues)) {
    if (queue->gpu == call->current_gpu()) call.finish(*queue);
  }
  return CUDA_SUCCESS;
}

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int priority) {
  const Call call;
  demand(flags == CU_STREAM_NON_BLOCKING,
         "a stream that is ordered with the default stream would wait for the caller's work");
  const auto queue = call->queues.emplace_back(std::make_shared<Queue>(Queue{call->current_gpu(), priority}));
  call->streams[*stream = reinterpret_cast<CUstream>(queue.get())] = queue;
  return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) {
  const Call call;
  demand(call->streams.erase(stream) == 1, "a stream is destroyed twice");
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  demand(flags == CU_EVENT_DISABLE_TIMING, "an event has other flags than are simulated");
  *event = new CUevent_st{Call()->current_gpu()};
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
  const Call call;
  delete event;
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  const Call call;
  if (call->has_crashed) return CUDA_ERROR_ILLEGAL_ADDRESS;
  const std::shared_ptr<Queue>& queue = call->queue_of(stream);
  if (event->gpu != queue->gpu) return CUDA_ERROR_INVALID_HANDLE;
  *event = {event->gpu, queue, queue->queued, queue->doing};
  return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
  const Call call;
  call->mind_captures("cuEventQuery");
  if (!event->queue || call->lie == "query " + event->after) return CUDA_SUCCESS;
  event->queue->is_awaited = true;
  call->tick();
  if (call->has_crashed) return CUDA_ERROR_ILLEGAL_ADDRESS;
  return event->queue->ended >= event->count ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  const Call call;
  demand(flags == CU_EVENT_WAIT_DEFAULT, "a wait has a flag that is for capture only");
  if (event->after == "caller") event->after = "taken";
  if (!event->queue || call->lie == "hold " + event->after) return CUDA_SUCCESS;
  call->enqueue(*call->queue_of(stream), "",
                [queue = event->queue, count = event->count] { return queue->ended >= count; });
  return CUDA_SUCCESS;
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, std::size_t bytes, CUstream stream) {
  Call call;
  if (call->has_crashed) return CUDA_ERROR_ILLEGAL_ADDRESS;
  Runtime& runtime = *call;
  const std::shared_ptr<Queue> queue = call->queue_of(stream);
  const int gpu = queue->gpu;
  const Block* source = call->find(from);
  const Block* target = call->find(to);
  const auto reach = [&runtime, gpu, bytes](CUdeviceptr address) {
    return runtime.reach(gpu, address, bytes, "a copy");
  };
  if (target == nullptr || (target->is_on_host() && (source == nullptr || source->is_on_host()))) {
    // A copy to pageable memory, or within the host, is synchronous.
    const bool is_pageable = source == nullptr;
    call.finish(*queue);
    std::memcpy(pointer_to(to), is_pageable ? pointer_to(from) : reach(from), bytes);
  } else if (source == nullptr) {
    // Pageable memory has usually been read when the call returns, but the bytes may land later.
    ++call->counts["device waits"];
    const bool reads_late = call->is_faulty("pageable is read late");
    call->enqueue(*queue, "upload", [=, kept = std::vector(pointer_to(from), pointer_to(from) + bytes)] {
      demand(!reads_late || std::ranges::equal(kept, std::span(pointer_to(from), bytes)),
             "a copy's source has changed");
      return std::memcpy(reach(to), kept.data(), bytes) != nullptr;
    });
  } else {
    const char* down = queue->priority < 0 ? "digests" : "download";
    call->enqueue(*queue, target->is_on_host() ? down : "upload",
                  [=] { return std::memcpy(reach(to), reach(from), bytes) != nullptr; });
  }
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void** arguments,
                        void** extra) {
  const Call call;
  if (call->has_crashed) return CUDA_ERROR_ILLEGAL_ADDRESS;
  Queue& queue = *call->queue_of(stream);
  if (blocks == 0 || function->gpu != queue.gpu) return CUDA_ERROR_INVALID_VALUE;
  demand(grid_y * grid_z * block_y * block_z == 1 && threads == reshard::cuda::kThreads && shared_bytes == 0 &&
             extra == nullptr,
         "a launch has another shape than the kernel expects");
  const auto launch = work_at(arguments[0], function->index);
  const bool crashes = ++call->counts["launches"] == 3 && call->is_faulty("kernel crashes");
  call->enqueue(queue, kind_of(*call, queue.gpu, launch), [&runtime = *call, gpu = queue.gpu, launch, blocks, crashes] {
    runtime.has_crashed |= crashes;
    if (!runtime.has_crashed) run_grid(runtime, gpu, launch, blocks);
    return true;
  });
  return CUDA_SUCCESS;
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
