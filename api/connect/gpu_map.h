#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include <reshard/options.h>

#include "backends/transports/nccl/nccl_transport.h"
#include "resharder/plan/schedule.h"

namespace reshard {

/// Which processes' GPUs may be joined, and how. It involves no other process, and all come to the same map.
class GpuMap {
 public:
  enum class Distance {
    apart,  ///< One has no GPU, or the options ask for the process group's own transport.
    near,   ///< For CUDA IPC.
    far,    ///< For NCCL.
  };

  /// What a process would use NCCL for.
  struct Candidate {
    bool sends = false;
    bool receives = false;
    std::string nccl;     ///< Its version, if it can be used,
    std::string failure;  ///< and else the reason.
  };

  /// Both lists are by process. `gpus` has UUIDs, and is empty for a process that uses none.
  GpuMap(std::vector<int> hosts, std::vector<std::string> gpus, TransportChoice choice);

  [[nodiscard]] Distance distance(int a, int b) const;

  /// Two ranks on one GPU would fail the whole communicator. So one process joins for each GPU, one that sends if there
  /// is any; and it may take in one proxied rank, which only receives. That is a trainer and an engine that share their
  /// GPUs.
  void elect(std::span<const Candidate> candidates);
  /// Afterwards, `process` or nobody uses NCCL.
  void exclude(int process, std::string reason);
  void exclude_all(const std::string& reason);

  /// By their rank in the communicator.
  [[nodiscard]] const std::vector<int>& members() const { return members_; }
  /// The member that sends and receives for `process`.
  [[nodiscard]] std::optional<int> delegate(int process) const { return delegates_[process]; }
  [[nodiscard]] int rank_of(int process) const;
  [[nodiscard]] std::optional<int> proxied_by(int member) const;
  [[nodiscard]] bool use_nccl(int a, int b) const;
  /// For two that are far, and do not use it.
  [[nodiscard]] const std::string& why_no_nccl(int a, int b) const { return reasons_[delegates_[a] ? b : a]; }

  /// A member's part in an update. `proxied_buckets` are its proxied rank's incoming buckets.
  [[nodiscard]] std::vector<cuda::NcclGroup> groups(int member, const Schedule& schedule,
                                                    std::span<const Bucket> proxied_buckets) const;

 private:
  std::vector<int> hosts_;
  std::vector<std::string> gpus_;
  TransportChoice choice_;
  std::vector<int> members_;
  std::vector<std::optional<int>> delegates_;
  std::vector<std::string> reasons_;
};

}  // namespace reshard
