#pragma once

#include <memory>

namespace reshard {

class ControlPlane;

/// A ProcessGroup is the processes that take part in updates. It is a handle: copies share the group, and may be used
/// by one thread at a time. <reshard/mpi.h> makes one from a communicator.
class ProcessGroup {
 public:
  /// This process alone, hosting every rank of both sides.
  [[nodiscard]] static ProcessGroup alone();

  [[nodiscard]] int process() const;
  [[nodiscard]] int processes() const;

 private:
  friend ProcessGroup group_over(std::shared_ptr<ControlPlane> control);
  friend ControlPlane& control_of(const ProcessGroup& group);
  explicit ProcessGroup(std::shared_ptr<ControlPlane> control);

  std::shared_ptr<ControlPlane> control_;
};

}  // namespace reshard
