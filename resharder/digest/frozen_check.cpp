#include "resharder/digest/frozen_check.h"

#include "interface/digest.h"

namespace reshard {
namespace {

Digest total_of(DigestScan& scan, Device& device, std::span<const Location> buffers) {
  scan.run(device, buffers);
  Digest total;
  for (std::size_t item = 0; item < scan.items().size(); ++item) total += scan.digest_of(item);
  return total;
}

Digest written(const Schedule& schedule, const DigestVerifier& verifier) {
  const std::vector<DigestEntry>& entries = schedule.digest_plan->entries;
  Digest total;
  for (std::size_t index = 0; index < schedule.passes.back().first_partial; ++index) {
    if (entries[index].kind != DigestEntry::Kind::sent) total += verifier.partials()[index].digest;
  }
  return total;
}

}  // namespace

FrozenCheck::FrozenCheck(const Schedule& schedule, std::int64_t task_bytes)
    : schedule_(schedule),
      sources_(
          schedule.sources,
          [&](const DigestScan::Item& item) {
            const BufferRow& row = schedule.sources.tables().buffers[item.row];
            return item.slice != nullptr && schedule.frozen->in_source[row.tensors[item.slice->member]];
          },
          task_bytes),
      targets_(
          schedule.targets,
          [&](const DigestScan::Item& item) {
            const BufferRow& row = schedule.targets.tables().buffers[item.row];
            return item.slice != nullptr && schedule.frozen->contains(row, item.slice->member);
          },
          task_bytes) {}

bool FrozenCheck::run(Device& device, std::span<const Location> buffers, const DigestVerifier* last,
                      Collective& collective) {
  Digest offered;
  std::int64_t objections = 0;
  const std::exception_ptr failure = failure_of([&] {
    offered = total_of(sources_, device, buffers);
    if (last == nullptr || offered != sent_ || total_of(targets_, device, buffers) != written(schedule_, *last))
      ++objections;
  });
  collective.all_reduce("checking the frozen tensors", failure, std::span(&objections, 1), collective.deadline());
  sent_ = offered;
  return objections == 0;
}

}  // namespace reshard
