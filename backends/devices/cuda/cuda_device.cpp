#include "backends/devices/cuda/cuda_device.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <utility>

#include "interface/support/deadline.h"
#include "interface/support/fail.h"

namespace reshard::cuda {

CudaDevice::CudaDevice(const Gpu& gpu, const Workload& workload, std::unique_ptr<Device> cpu)
    : gpu_(gpu),
      fence_(gpu.make_event()),
      address_table_(gpu, workload.buffers),
      partials_(gpu, workload.partials * sizeof(PartialDigest)),
      overflow_(gpu.allocate_pinned(sizeof(std::uint64_t))),
      most_formula_bytes_(workload.most_formula_bytes),
      host_bounce_(gpu, address_table_, std::move(cpu)) {
  std::ranges::fill(overflow_.bytes, std::byte{0});
  // Other processes wait for buckets, and nobody waits for the rest.
  for (int index = 0; index < kStreams; ++index) {
    streams_[index] = gpu.make_stream(index < kStreams / 2 ? Gpu::Priority::high : Gpu::Priority::normal);
  }
  for (Event& event : events_) event = gpu.make_event();

  Tables tables;
  std::vector<Tables::Table> places;
  places.reserve(workload.tables.size());
  for (const std::span<const Copy> copies : workload.tables) places.push_back(tables.add(copies));
  const PlaceKeys keys = make_place_keys();
  std::vector<std::byte> image(sizeof(keys) + tables.bytes());
  std::memcpy(image.data(), &keys, sizeof(keys));
  tables.write(image.data() + sizeof(keys));
  image_ = gpu.allocate(image.size());
  gpu.copy(image_.bytes.data(), image, streams_.front().get());
  gpu.finish(streams_.front().get());
  for (std::size_t index = 0; index < places.size(); ++index) {
    launches_[workload.tables[index].data()] = tables.launch_of(places[index], image_.bytes.data() + sizeof(keys), {});
  }
}

/// An update that failed before its first batch has left the addresses on their way.
CudaDevice::~CudaDevice() {
  noting_failure([&] { gpu_.finish(streams_.front().get()); });
}

void CudaDevice::bind(const Binding& binding) {
  // The host waits, and not just our streams. The caller's work may be writing host memory, which the CPU is about to
  // read; and its collectives must be over, on every process, before our NCCL starts.
  gpu_.record(fence_, binding.stream);
  if (!wait_until(binding.deadline, [&] { return gpu_.reached(fence_); })) {
    fail<SystemError>("timed out waiting for the earlier work on the caller's CUDA stream");
  }
  FormulaTable* const formulas = formulas_ ? &*formulas_ : nullptr;
  if (address_table_.bind(binding, formulas, streams_.front().get())) follow(streams_.front().get());
  if (formulas_) formulas_->upload_formulas();
}

void CudaDevice::launch(const Batch& batch, int event) {
  if (batch.copies.empty()) return;
  noting_failure([&] {
    if (!batch.partials.empty() && batch.partials.data() != open_partials_.data()) upload_partials(batch.partials);
    const auto uploaded = launches_.find(batch.copies.data());
    Launch launch = uploaded == launches_.end() ? Launch() : uploaded->second;
    launch.buffers = address_of(address_table_.addresses().data());
    launch.bucket = address_of(batch.bucket);
    launch.partials = batch.partials.empty() ? 0 : address_of(partials_.device.bytes.data());
    launch.place_keys = address_of(image_.bytes.data());
    launch.overflow = address_of(overflow_.bytes.data());
    if (uploaded == launches_.end() || !address_table_.covers(batch.copies))
      return host_bounce_.start(batch, event, launch);

    Stream stream = streams_[(batch.bucket == nullptr ? kStreams / 2 : 0) + event % (kStreams / 2)].get();
    address_table_.launch(batch.copies, launch, stream);
    gpu_.record(events_[event], stream);
    is_launched_[event] = true;
  });
}

bool CudaDevice::finished(int event) {
  // A GPU that reports an error has stopped, so the batch is over then too.
  if (std::exchange(is_launched_[event], false))
    noting_failure([&] { is_launched_[event] = !gpu_.reached(events_[event]); });
  return !is_launched_[event] && !host_bounce_.is_running(event);
}

void CudaDevice::drain() noexcept {
  for (int event = 0; event < kEvents; ++event) {
    for (Backoff backoff; !finished(event);) {
      if (help()) {
        backoff.reset();
      } else {
        backoff.pause();
      }
    }
  }
  noting_failure([&] {
    // A sink may still be reading its last group.
    wait_for_fence();
    download_partials();
  });
  open_partials_ = {};
}

std::exception_ptr CudaDevice::take_failure() noexcept {
  const std::exception_ptr bounced = host_bounce_.take_failure();
  const std::exception_ptr direct = std::exchange(failure_, nullptr);
  const std::exception_ptr overflow = take_overflow();
  return direct ? direct : bounced ? bounced : overflow;
}

std::exception_ptr CudaDevice::take_overflow() const noexcept {
  // Kernels may be running.
  const std::atomic_ref word(*reinterpret_cast<std::uint64_t*>(overflow_.bytes.data()));
  if (word.load(std::memory_order_relaxed) == 0) return nullptr;
  return std::make_exception_ptr(OverflowError(unpack(word.exchange(0))));
}

Memory CudaDevice::open_workspace(std::int64_t bytes, std::span<const ComputedBuffer> computed) {
  left_to_cpu_.reserve(address_table_.addresses().size() / sizeof(Address));
  return formulas_.emplace(gpu_, computed, bytes, most_formula_bytes_).workspace();
}

void CudaDevice::upload_workspace(Interval bytes) {
  if (address_table_.computes_any()) formulas_->upload(bytes);
}

void CudaDevice::find_maxima(std::span<const Location> buffers) {
  left_to_cpu_.assign(buffers.begin(), buffers.end());
  for (std::size_t number = 0; number < buffers.size(); ++number) {
    if (address_table_.computes(number)) left_to_cpu_[number] = {};
  }
  host_bounce_.cpu().find_maxima(left_to_cpu_);
  if (address_table_.computes_any()) formulas_->find_maxima();
}

Footprint CudaDevice::footprint() const {
  const std::size_t on_device = address_table_.addresses().size() + partials_.device.bytes.size();
  const Footprint own{static_cast<std::int64_t>(on_device + host_bounce_.pinned_bytes()),
                      static_cast<std::int64_t>(on_device + host_bounce_.device_bytes() + image_.bytes.size())};
  return formulas_ ? own + formulas_->footprint() : own;
}

void CudaDevice::follow(Stream stream) {
  gpu_.record(fence_, stream);
  for (const OwnedStream& own : streams_) gpu_.hold_until(own.get(), fence_);
  gpu_.hold_until(host_bounce_.stream(), fence_);
}

void CudaDevice::wait_for_fence() {
  for (Backoff backoff; !gpu_.reached(fence_);) backoff.pause();
}

void CudaDevice::upload_partials(std::span<PartialDigest> partials) {
  if (!open_partials_.empty())
    fail<SystemError>("batches with other partial digests were launched before the device was drained");
  if (partials.size_bytes() > partials_.host.bytes.size()) partials_ = PinnedPair(gpu_, partials.size_bytes());
  std::memcpy(partials_.host.bytes.data(), partials.data(), partials.size_bytes());
  gpu_.copy(partials_.device.bytes.data(), partials_.host.bytes.first(partials.size_bytes()), streams_.front().get());
  follow(streams_.front().get());
  open_partials_ = partials;
}

void CudaDevice::download_partials() {
  if (open_partials_.empty()) return;
  gpu_.copy(partials_.host.bytes.data(), partials_.device.bytes.first(open_partials_.size_bytes()),
            streams_.front().get());
  gpu_.record(fence_, streams_.front().get());
  wait_for_fence();
  std::memcpy(open_partials_.data(), partials_.host.bytes.data(), open_partials_.size_bytes());
}

}  // namespace reshard::cuda
