#include "resharder/audit.h"

#include <map>
#include <tuple>

#include "interface/digest.h"
#include "resharder/memory_checks.h"
#include "resharder/on_behalf_of.h"
#include "resharder/survey.h"

namespace reshard {
namespace {

using Spot = std::tuple<int, int, std::int64_t>;

/// A part is known by its offset, since an account may name an equal one of another rank. Null stands for the padding.
Spot spot_of(int rank, int row, const Part* part) { return {rank, row, part == nullptr ? -1 : part->offset}; }

/// What the update left in each piece and each buffer's padding.
std::map<Spot, Digest> expectations(const Schedule& schedule, const Ledger& ledger) {
  std::map<Spot, Digest> expected;
  const Books& books = schedule.books.value();
  for (std::size_t index = 0; index < books.accounts.size(); ++index) {
    const Account& account = books.accounts[index];
    if (account.kind == Account::Kind::sent) continue;
    const int rank = books.audiences[account.audience].front();
    expected[spot_of(rank, account.row, account.part)] += ledger.tallies()[index].digest;
  }
  for (const std::vector<int>& rows : schedule.steps) {
    for (const auto& [rank, local] : schedule.targets.ranks()) {
      for (const int row : rows) expected[spot_of(rank, row, nullptr)] = {};
    }
  }
  return expected;
}

}  // namespace

Audit audit(const Schedule& schedule, const Ledger& ledger, std::span<Sink* const> sinks, Device& device,
            const std::function<void(std::span<const Location>)>& bind) {
  const std::map<Spot, Digest> expected = expectations(schedule, ledger);
  Audit result;
  std::vector<Location> locations(schedule.targets.end_number());
  for (Sink* sink : sinks) {
    const LocalRanks::Rank& local = schedule.targets.ranks().at(sink->rank());
    on_behalf_of(fmt::format("target rank {}", sink->rank()), [&] {
      const std::span<const ConstMemory> memory = sink->weights();
      if (memory.empty() && !local.holdings.empty()) fail("it does not show its weights, so they cannot be audited");
      check_count(memory.size(), local.holdings.size());
      for (std::size_t index = 0; index < memory.size(); ++index) {
        const Holding& holding = local.holdings[index];
        if (holding.bytes() == 0) continue;
        if (memory[index].empty() || !expected.contains(spot_of(sink->rank(), holding.index, nullptr))) {
          result.skipped.push_back(holding.row->label.name);
          continue;
        }
        check_memory(memory[index], holding.bytes(), holding);
        // A survey writes nothing.
        locations[local.first_number + index].address = const_cast<std::byte*>(memory[index].data());
        result.bytes += holding.bytes();
      }
    });
  }

  Survey survey(schedule.targets, [&](const Survey::Item& item) {
    return locations[schedule.targets.number(item.rank, item.row)].address != nullptr &&
           expected.contains(spot_of(item.rank, item.row, item.part));
  });
  bind(locations);
  survey.run(device, locations);
  const LayoutTables& tables = schedule.targets.tables();
  for (std::size_t index = 0; index < survey.items().size(); ++index) {
    const auto& [rank, row, part] = survey.items()[index];
    const Digest written = expected.at(spot_of(rank, row, part));
    if (survey.digest_of(index) == written) continue;
    const BufferRow& buffer = tables.buffers[row];
    if (part == nullptr)
      fail<SystemError>("the padding of {} on target rank {} is no longer zeros", buffer.label.name, rank);
    fail<SystemError>("{} has changed in {} on target rank {}: its digest was {} when written, and is {} now",
                      tables.tensors[buffer.tensors[part->member]].name, buffer.label.name, rank, to_string(written),
                      to_string(survey.digest_of(index)));
  }
  return result;
}

}  // namespace reshard
