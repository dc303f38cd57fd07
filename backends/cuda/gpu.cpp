#include "backends/cuda/gpu.h"

#include "interface/waiting.h"

namespace reshard::cuda {

void Gpu::finish(Stream stream) const {
  const Event event = make_event();
  record(event, stream);
  for (Backoff backoff; !reached(event);) backoff.pause();
}

}  // namespace reshard::cuda
