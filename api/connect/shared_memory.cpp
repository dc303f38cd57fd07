#include "api/connect/shared_memory.h"

namespace reshard {

std::shared_ptr<shm::ShmTransport> share_memory(Collective& collective, std::span<const int> peers,
                                                std::size_t ring_bytes) {
  const ControlPlane& control = collective.control();
  std::shared_ptr<shm::ShmTransport> shared;
  collective.run_all("making the ring", [&] {
    if (!peers.empty())
      shared = std::make_shared<shm::ShmTransport>(control.process(), control.processes(), ring_bytes);
  });
  const std::vector<std::string> addresses =
      collective.all_gather("sharing the rings", shared ? shared->address() : "");
  const Deadline deadline = collective.deadline();
  const auto join = [&] {
    if (shared) shared->join(peers, addresses, deadline);
  };
  collective.agree("opening the rings", Collective::failure_of(join), deadline);
  return shared;
}

}  // namespace reshard
