#include "api/connect/gpu_map.h"

#include <algorithm>
#include <map>

#include "interface/support/fail.h"

namespace reshard {

GpuMap::GpuMap(std::vector<int> hosts, std::vector<std::string> gpus, TransportChoice choice)
    : hosts_(std::move(hosts)),
      gpus_(std::move(gpus)),
      choice_(choice),
      delegates_(gpus_.size()),
      reasons_(gpus_.size()) {}

GpuMap::Distance GpuMap::distance(int a, int b) const {
  if (gpus_[a].empty() || gpus_[b].empty() || choice_ == TransportChoice::network) return Distance::apart;
  const bool is_near = hosts_[a] == hosts_[b] && (choice_ != TransportChoice::nccl || gpus_[a] == gpus_[b]);
  return is_near ? Distance::near : Distance::far;
}

void GpuMap::elect(std::span<const Candidate> candidates) {
  std::map<std::string, int> member_on;
  for (const bool senders : {true, false}) {
    for (int process = 0; process < std::ssize(candidates); ++process) {
      const Candidate& candidate = candidates[process];
      if (candidate.sends != senders || !(candidate.sends || candidate.receives)) continue;
      const auto member = member_on.find(gpus_[process]);
      if (member == member_on.end() && candidate.nccl.empty()) {
        reasons_[process] = candidate.failure;
      } else if (member == member_on.end()) {
        delegates_[process] = member_on[gpus_[process]] = process;
        members_.push_back(process);
      } else if (!senders && hosts_[process] == hosts_[member->second] && !proxied_by(member->second)) {
        delegates_[process] = member->second;
      } else {
        reasons_[process] =
            fmt::format("processes {} and {} share a GPU, and only one can use NCCL on it", member->second, process);
      }
    }
  }
  std::ranges::sort(members_);
  for (const int member : members_) {
    const int first = members_.front();
    if (candidates[member].nccl == candidates[first].nccl) continue;
    return exclude_all(fmt::format("process {} has NCCL {}, but process {} has {}", first, candidates[first].nccl,
                                   member, candidates[member].nccl));
  }
  if (members_.size() == 1) exclude_all("no second GPU can use NCCL");
}

void GpuMap::exclude(int process, std::string reason) {
  delegates_[process].reset();
  reasons_[process] = std::move(reason);
}

void GpuMap::exclude_all(const std::string& reason) {
  members_.clear();
  for (int process = 0; process < std::ssize(delegates_); ++process) {
    if (delegates_[process]) exclude(process, reason);
  }
}

int GpuMap::rank_of(int process) const {
  return static_cast<int>(std::ranges::lower_bound(members_, delegates_[process].value()) - members_.begin());
}

std::optional<int> GpuMap::proxied_by(int member) const {
  for (int process = 0; process < std::ssize(delegates_); ++process) {
    if (process != member && delegates_[process] == member) return process;
  }
  return std::nullopt;
}

bool GpuMap::use_nccl(int a, int b) const { return distance(a, b) == Distance::far && delegates_[a] && delegates_[b]; }

std::vector<cuda::NcclGroup> GpuMap::groups(int member, const Schedule& schedule,
                                            std::span<const Bucket> proxied_buckets) const {
  using Kind = cuda::NcclGroup::Leg::Kind;
  const auto wave = [&](const Bucket& bucket) { return wave_of(bucket, static_cast<int>(hosts_.size())); };
  std::map<Wave, cuda::NcclGroup> waves;
  const auto add = [&](const Bucket& bucket, Kind kind, int peer, std::size_t index) {
    waves[wave(bucket)].legs.push_back({kind, rank_of(peer), index, kHeaderBytes + bucket.bytes});
  };
  for (std::size_t index = 0; index < schedule.outgoing.size(); ++index) {
    for (const int reader : schedule.outgoing[index].path.readers) {
      if (use_nccl(member, reader)) add(schedule.outgoing[index], Kind::send, reader, index);
    }
  }
  for (std::size_t index = 0; index < schedule.incoming.size(); ++index) {
    const Bucket& bucket = schedule.incoming[index];
    if (use_nccl(member, bucket.path.sender)) add(bucket, Kind::receive, bucket.path.sender, index);
  }
  if (const std::optional<int> proxied = proxied_by(member)) {
    std::size_t relayed = 0;
    for (const Bucket& bucket : proxied_buckets) {
      if (use_nccl(*proxied, bucket.path.sender)) add(bucket, Kind::relay, bucket.path.sender, relayed++);
    }
  }

  std::vector<cuda::NcclGroup> ordered;
  BucketProgress needs;
  for (auto& [now, group] : waves) {
    while (needs.sent < schedule.outgoing.size() && wave(schedule.outgoing[needs.sent]) <= now) ++needs.sent;
    for (; needs.expected < schedule.incoming.size() && wave(schedule.incoming[needs.expected]) <= now;
         ++needs.expected) {
      if (!use_nccl(member, schedule.incoming[needs.expected].path.sender)) needs.unpacked = needs.expected + 1;
    }
    group.needs = needs;
    group.is_frozen = now.round < 0;
    ordered.push_back(std::move(group));
  }
  return ordered;
}

}  // namespace reshard
