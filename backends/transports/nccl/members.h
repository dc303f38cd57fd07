#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

namespace reshard::cuda {

/// Who uses NCCL. It involves no other process, and all come to the same result.
///
/// Two ranks on one GPU would fail the whole communicator. So one process joins for each GPU, one that sends if there
/// is any; and it may be the proxy of one other, which only receives. That is a trainer and an engine that share GPUs.
class NcclMembers {
 public:
  /// What a process would use NCCL for.
  struct Candidate {
    bool sends = false;
    bool receives = false;
    std::string version;  ///< Of its NCCL, if that can be used,
    std::string failure;  ///< and else the reason.
  };

  /// All are by process.
  NcclMembers(std::span<const Candidate> candidates, std::span<const int> hosts, std::span<const std::string> gpus);

  /// Afterwards, `process` or nobody uses NCCL.
  void exclude(int process, std::string reason);
  void exclude_all(const std::string& reason);

  /// By their rank in the communicator.
  [[nodiscard]] const std::vector<int>& all() const { return members_; }
  /// The member that sends and receives for `process`: itself, or its proxy.
  [[nodiscard]] std::optional<int> delegate(int process) const { return delegates_[process]; }
  /// Of that member.
  [[nodiscard]] int rank_of(int process) const;
  [[nodiscard]] std::optional<int> proxied_by(int member) const;
  /// For a candidate with no delegate.
  [[nodiscard]] const std::string& why_excluded(int process) const { return reasons_[process]; }

 private:
  std::vector<int> members_;
  std::vector<std::optional<int>> delegates_;
  std::vector<std::string> reasons_;
};

}  // namespace reshard::cuda
