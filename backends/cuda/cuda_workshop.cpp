#include "backends/cuda/cuda_workshop.h"

#include "backends/cuda/reach.h"
#include "backends/cuda/tables.h"
#include "interface/waiting.h"

namespace reshard::cuda {

Memory CudaWorkshop::open(std::int64_t bytes) {
  stream_ = gpu_.make_stream();
  done_ = gpu_.make_event();
  host_ = gpu_.allocate_pinned(bytes);
  if (bytes <= most_bytes_) twin_ = gpu_.allocate(bytes);
  return host_.bytes;
}

void CudaWorkshop::publish(Interval bytes) {
  if (twin_.bytes.empty()) return;
  gpu_.copy(twin_.bytes.data() + bytes.begin, host_.bytes.subspan(bytes.begin, bytes.size()), stream_.get());
  finish();
}

bool CudaWorkshop::holds(ConstMemory memory, const std::string& name) const {
  const Region::Kind kind = usable_region_of(gpu_, memory.data(), [&] { return name; }).kind;
  return kind == Region::Kind::device || kind == Region::Kind::managed;
}

void CudaWorkshop::find_maxima(const PlacedFormula* formulas, std::int64_t blocks) {
  gpu_.launch(Gauging{address_of(formulas), static_cast<std::uint32_t>(blocks)}, stream_.get());
  finish();
}

void CudaWorkshop::finish() const {
  gpu_.record(done_, stream_.get());
  for (Backoff backoff; !gpu_.reached(done_);) backoff.pause();
}

}  // namespace reshard::cuda
