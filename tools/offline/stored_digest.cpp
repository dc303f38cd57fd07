#include "tools/offline/stored_digest.h"

#include <algorithm>

#include "api/connect/cores.h"
#include "backends/devices/cpu/cpu_device.h"
#include "interface/digest.h"
#include "resharder/digest/replica_check.h"

namespace reshard {
namespace {

constexpr int kMaxReadingThreads = 8;

/// All of a checkpoint's ranks, in this process.
struct OpenRanks {
  explicit OpenRanks(const checkpoints::Checkpoint& checkpoint)
      : tensor_index(checkpoint.layout), local(checkpoint.layout, std::vector<int>(checkpoint.layout.ranks()), 0, 0) {
    for (const auto& [rank, buffers] : local.ranks()) {
      const ReadableSource& source = *sources.emplace_back(checkpoint.source(rank));
      for (std::size_t index = 0; index < buffers.local_buffers.size(); ++index) {
        locations.push_back({.source = &source, .index = index});
      }
    }
  }

  TensorIndex tensor_index;
  LocalRanks local;
  std::vector<std::unique_ptr<ReadableSource>> sources;
  std::vector<Location> locations;
  CpuDevice device{std::clamp(static_cast<int>(allowed_cores().size()), 1, kMaxReadingThreads)};
};

}  // namespace

Digest digest_of(const checkpoints::Checkpoint& checkpoint) {
  OpenRanks ranks(checkpoint);
  DigestScan scan(ranks.local, [&](const DigestScan::Item& item) {
    return item.slice != nullptr && ranks.tensor_index.find(item.rank, item.row, *item.slice).replica == 0;
  });
  scan.run(ranks.device, ranks.locations);
  checkpoint.confirm();
  Digest digest;
  for (std::size_t item = 0; item < scan.items().size(); ++item) digest += scan.digest_of(item);
  return digest;
}

std::optional<std::string> replicas_problem(const checkpoints::Checkpoint& checkpoint) {
  OpenRanks ranks(checkpoint);
  const ProcessGroup group = ProcessGroup::alone();
  Collective collective(control_of(group), Seconds(1));
  try {
    ReplicaCheck(ranks.tensor_index, ranks.local).run(ranks.device, ranks.locations, collective);
  } catch (const InputError& error) {
    checkpoint.confirm();
    return error.what();
  }
  checkpoint.confirm();
  return std::nullopt;
}

}  // namespace reshard
