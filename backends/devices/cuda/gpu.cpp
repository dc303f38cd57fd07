#include "backends/devices/cuda/gpu.h"

#include "interface/support/deadline.h"

namespace reshard::cuda {

void Gpu::finish(Stream stream) const {
  const Event event = make_event();
  record(event, stream);
  for (Backoff backoff; !reached(event);) backoff.pause();
}

}  // namespace reshard::cuda
