#include "resharder/digest/audit.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "interface/digest.h"
#include "interface/memory_checks.h"
#include "interface/support/fail.h"
#include "resharder/digest/scan.h"

namespace reshard {
namespace {

using PieceKey = std::tuple<int, int, std::int64_t>;

/// A slice is known by its offset, since a digest entry may name an equal one of another rank. Null stands for the
/// padding.
PieceKey piece_key(int rank, int row, const Slice* slice) { return {rank, row, slice == nullptr ? -1 : slice->offset}; }

/// What the update left in each piece and each buffer's padding.
std::map<PieceKey, Digest> expectations(const Schedule& schedule, const DigestVerifier& verifier) {
  std::map<PieceKey, Digest> expected;
  const DigestPlan& digest_plan = schedule.digest_plan.value();
  for (std::size_t index = 0; index < digest_plan.entries.size(); ++index) {
    const DigestEntry& entry = digest_plan.entries[index];
    if (entry.kind == DigestEntry::Kind::sent) continue;
    const int rank = digest_plan.rank_sets[entry.rank_set].front();
    expected[piece_key(rank, entry.row, entry.slice)] += verifier.partials()[index].digest;
  }
  for (const std::vector<int>& rows : schedule.steps) {
    for (const auto& [rank, local] : schedule.targets.ranks()) {
      for (const int row : rows) expected[piece_key(rank, row, nullptr)] = {};
    }
  }
  return expected;
}

}  // namespace

Audit audit(const Schedule& schedule, const DigestVerifier& verifier, std::span<Sink* const> sinks, Device& device,
            Binding binding) {
  const std::map<PieceKey, Digest> expected = expectations(schedule, verifier);
  Audit result;
  std::vector<Location> locations(schedule.targets.end_number());
  for (Sink* sink : sinks) {
    const LocalRanks::Rank& local = schedule.targets.ranks().at(sink->rank());
    with_context(sink->rank_name(), [&] {
      const std::span<const ConstMemory> memory = sink->weights();
      if (memory.empty() && !local.local_buffers.empty())
        fail("it does not show its weights, so they cannot be audited");
      check_count(memory.size(), local.local_buffers.size());
      for (std::size_t index = 0; index < memory.size(); ++index) {
        const LocalBuffer& local_buffer = local.local_buffers[index];
        if (local_buffer.bytes() == 0) continue;
        if (memory[index].empty() || !expected.contains(piece_key(sink->rank(), local_buffer.index, nullptr))) {
          result.skipped.push_back(local_buffer.row->label.name);
          continue;
        }
        check_memory(memory[index], local_buffer.bytes(), local_buffer.row->label.name);
        // A scan writes nothing.
        locations[local.first_number + index].address = const_cast<std::byte*>(memory[index].data());
        result.bytes += local_buffer.bytes();
      }
    });
  }

  DigestScan scan(schedule.targets, [&](const DigestScan::Item& item) {
    return locations[schedule.targets.number(item.rank, item.row)].address != nullptr &&
           expected.contains(piece_key(item.rank, item.row, item.slice));
  });
  binding.buffers = locations;
  device.bind(binding);
  scan.run(device, locations);
  const LayoutTables& tables = schedule.targets.tables();
  for (std::size_t index = 0; index < scan.items().size(); ++index) {
    const auto& [rank, row, slice] = scan.items()[index];
    const Digest written = expected.at(piece_key(rank, row, slice));
    if (scan.digest_of(index) == written) continue;
    const BufferRow& buffer = tables.buffers[row];
    const std::string name = (*std::ranges::find(sinks, rank, &Sink::rank))->rank_name();
    if (slice == nullptr) fail<SystemError>("the padding of {} on {} is no longer zeros", buffer.label.name, name);
    fail<SystemError>("{} has changed in {} on {}: its digest was {} when written, and is {} now",
                      tables.tensors[buffer.tensors[slice->member]].name, buffer.label.name, name, to_string(written),
                      to_string(scan.digest_of(index)));
  }
  return result;
}

}  // namespace reshard
