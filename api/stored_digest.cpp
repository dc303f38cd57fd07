#include "api/stored_digest.h"

#include <algorithm>

#include "api/cores.h"
#include "interface/digest.h"
#include "resharder/cpu/cpu_device.h"
#include "resharder/replica_check.h"

namespace reshard {
namespace {

constexpr int kMaxReadingThreads = 8;

/// All of a checkpoint's ranks, in this process.
struct OpenRanks {
  explicit OpenRanks(const files::Checkpoint& checkpoint)
      : catalog(checkpoint.layout), local(checkpoint.layout, std::vector<int>(checkpoint.layout.ranks()), 0, 0) {
    for (const auto& [rank, buffers] : local.ranks()) {
      const ReadableSource& source = *sources.emplace_back(checkpoint.source(rank));
      for (std::size_t index = 0; index < buffers.holdings.size(); ++index) {
        locations.push_back({.source = &source, .index = index});
      }
    }
  }

  Catalog catalog;
  LocalRanks local;
  std::vector<std::unique_ptr<ReadableSource>> sources;
  std::vector<Location> locations;
  CpuDevice device{std::clamp(static_cast<int>(allowed_cores().size()), 1, kMaxReadingThreads)};
};

}  // namespace

Digest digest_of(const files::Checkpoint& checkpoint) {
  OpenRanks ranks(checkpoint);
  Survey survey(ranks.local, [&](const Survey::Item& item) {
    return item.part != nullptr && ranks.catalog.find(item.rank, item.row, *item.part).replica == 0;
  });
  survey.run(ranks.device, ranks.locations);
  checkpoint.confirm();
  Digest digest;
  for (std::size_t item = 0; item < survey.items().size(); ++item) digest += survey.digest_of(item);
  return digest;
}

std::optional<std::string> replicas_problem(const files::Checkpoint& checkpoint) {
  OpenRanks ranks(checkpoint);
  const ProcessGroup group = ProcessGroup::alone();
  Agreement agreement(control_of(group), Seconds(1));
  try {
    ReplicaCheck(ranks.catalog, ranks.local).run(ranks.device, ranks.locations, agreement);
  } catch (const InputError& error) {
    checkpoint.confirm();
    return error.what();
  }
  checkpoint.confirm();
  return std::nullopt;
}

}  // namespace reshard
