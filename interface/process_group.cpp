#include <reshard/process_group.h>

#include "interface/support/fail.h"
#include "interface/transport.h"

namespace reshard {
namespace {

class Alone final : public ControlPlane {
 public:
  [[nodiscard]] int process() const override { return 0; }
  [[nodiscard]] int processes() const override { return 1; }
  bool send(int peer, std::string_view /*message*/, Deadline /*deadline*/) override { fail_to_reach(peer); }
  bool try_receive(int peer, std::string& /*message*/, Deadline /*deadline*/) override { fail_to_reach(peer); }
  std::unique_ptr<Transport> open_network(const NetworkNeeds& /*needs*/) override { fail_to_reach(1); }

 private:
  [[noreturn]] static void fail_to_reach(int peer) { fail("there is no process {} in a group of one", peer); }
};

}  // namespace

ProcessGroup::ProcessGroup(std::shared_ptr<ControlPlane> control) : control_(std::move(control)) {}

ProcessGroup ProcessGroup::alone() { return ProcessGroup(std::make_shared<Alone>()); }

int ProcessGroup::process() const { return control_->process(); }

int ProcessGroup::processes() const { return control_->processes(); }

ProcessGroup group_over(std::shared_ptr<ControlPlane> control) { return ProcessGroup(std::move(control)); }

ControlPlane& control_of(const ProcessGroup& group) { return *group.control_; }

}  // namespace reshard
