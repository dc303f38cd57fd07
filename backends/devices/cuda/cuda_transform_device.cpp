#include "backends/devices/cuda/cuda_transform_device.h"

#include "backends/devices/cuda/address_table.h"
#include "backends/devices/cuda/tables.h"
#include "interface/support/deadline.h"

namespace reshard::cuda {

Memory CudaTransformDevice::open(std::int64_t bytes) {
  stream_ = gpu_.make_stream();
  done_ = gpu_.make_event();
  host_ = gpu_.allocate_pinned(bytes);
  if (bytes <= most_bytes_) device_copy_ = gpu_.allocate(bytes);
  return host_.bytes;
}

void CudaTransformDevice::publish(Interval bytes) {
  if (device_copy_.bytes.empty()) return;
  gpu_.copy(device_copy_.bytes.data() + bytes.begin, host_.bytes.subspan(bytes.begin, bytes.size()), stream_.get());
  finish();
}

bool CudaTransformDevice::holds(ConstMemory memory, const std::string& name) const {
  const Region::Kind kind = usable_region_of(gpu_, memory.data(), [&] { return name; }).kind;
  return kind == Region::Kind::device || kind == Region::Kind::managed;
}

void CudaTransformDevice::find_maxima(const PlacedFormula* formulas, std::int64_t blocks) {
  gpu_.launch(AmaxLaunch{address_of(formulas), static_cast<std::uint32_t>(blocks)}, stream_.get());
  finish();
}

void CudaTransformDevice::finish() const {
  gpu_.record(done_, stream_.get());
  for (Backoff backoff; !gpu_.reached(done_);) backoff.pause();
}

}  // namespace reshard::cuda
