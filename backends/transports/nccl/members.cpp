#include "backends/transports/nccl/members.h"

#include <algorithm>
#include <map>

#include <fmt/core.h>

namespace reshard::cuda {

NcclMembers::NcclMembers(std::span<const Candidate> candidates, std::span<const int> hosts,
                         std::span<const std::string> gpus)
    : delegates_(candidates.size()), reasons_(candidates.size()) {
  std::map<std::string, int> member_on;
  for (const bool senders : {true, false}) {
    for (int process = 0; process < std::ssize(candidates); ++process) {
      const Candidate& candidate = candidates[process];
      if (candidate.sends != senders || !(candidate.sends || candidate.receives)) continue;
      const auto member = member_on.find(gpus[process]);
      if (member == member_on.end() && candidate.version.empty()) {
        reasons_[process] = candidate.failure;
      } else if (member == member_on.end()) {
        delegates_[process] = member_on[gpus[process]] = process;
        members_.push_back(process);
      } else if (!senders && hosts[process] == hosts[member->second] && !proxied_by(member->second)) {
        delegates_[process] = member->second;
      } else {
        reasons_[process] =
            fmt::format("processes {} and {} share a GPU, and only one can use NCCL on it", member->second, process);
      }
    }
  }
  std::ranges::sort(members_);
  const auto version_of = [&](int member) { return candidates[member].version; };
  if (const auto odd = std::ranges::adjacent_find(members_, std::not_equal_to(), version_of); odd != members_.end()) {
    exclude_all(fmt::format("process {} has NCCL {}, but process {} has {}", odd[0], version_of(odd[0]), odd[1],
                            version_of(odd[1])));
  }
  if (members_.size() == 1) exclude_all("no second GPU can use NCCL");
}

void NcclMembers::exclude(int process, std::string reason) {
  delegates_[process].reset();
  reasons_[process] = std::move(reason);
}

void NcclMembers::exclude_all(const std::string& reason) {
  members_.clear();
  for (int process = 0; process < std::ssize(delegates_); ++process) {
    if (delegates_[process]) exclude(process, reason);
  }
}

int NcclMembers::rank_of(int process) const {
  return static_cast<int>(std::ranges::lower_bound(members_, delegates_[process].value()) - members_.begin());
}

std::optional<int> NcclMembers::proxied_by(int member) const {
  for (int process = 0; process < std::ssize(delegates_); ++process) {
    if (process != member && delegates_[process] == member) return process;
  }
  return std::nullopt;
}

}  // namespace reshard::cuda
