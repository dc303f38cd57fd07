#include <algorithm>

#include "backends/transports/cuda_ipc/factory.h"
#include "backends/transports/delta/factory.h"
#include "backends/transports/host_bounce/factory.h"
#include "backends/transports/nccl/factory.h"
#include "backends/transports/network_factory.h"
#include "backends/transports/shm/factory.h"
#include "backends/transports/transport_set.h"

namespace reshard {

TransportList list_transports(TransportContext& context, cuda::Ring* gpu_ring) {
  const bool has_gpus = !std::ranges::all_of(context.gpus, &std::string::empty);
  TransportList list;
  if (has_gpus) list.push_back(std::make_unique<cuda::IpcFactory>(context, gpu_ring));
  if (has_gpus) list.push_back(std::make_unique<cuda::NcclFactory>(context, gpu_ring));
  list.push_back(std::make_unique<shm::ShmFactory>(context));
  list.push_back(std::make_unique<NetworkFactory>(context));
  // These wrap the transports above.
  if (context.options.delta) list.push_back(std::make_unique<DeltaFactory>(context));
  if (has_gpus) list.push_back(std::make_unique<cuda::HostBounceFactory>(context));
  return list;
}

}  // namespace reshard
