#include "api/neighbours.h"

namespace reshard {

std::shared_ptr<shm::ShmTransport> share_memory(Agreement& agreement, std::span<const int> peers,
                                                std::size_t ring_bytes) {
  const ControlPlane& control = agreement.control();
  std::shared_ptr<shm::ShmTransport> shared;
  agreement.together("making the ring", [&] {
    if (!peers.empty())
      shared = std::make_shared<shm::ShmTransport>(control.process(), control.processes(), ring_bytes);
  });
  const std::vector<std::string> addresses = agreement.gather("sharing the rings", shared ? shared->address() : "");
  const Deadline deadline = agreement.deadline();
  const auto join = [&] {
    if (shared) shared->join(peers, addresses, deadline);
  };
  agreement.settle("opening the rings", Agreement::failure_of(join), deadline);
  return shared;
}

}  // namespace reshard
