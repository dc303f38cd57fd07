#include "resharder/frozen_check.h"

#include "interface/digest.h"

namespace reshard {
namespace {

Digest total_of(Survey& survey, Device& device, std::span<const Location> buffers) {
  survey.run(device, buffers);
  Digest total;
  for (std::size_t item = 0; item < survey.items().size(); ++item) total += survey.digest_of(item);
  return total;
}

}  // namespace

FrozenCheck::FrozenCheck(const Schedule& schedule, std::int64_t task_bytes)
    : schedule_(schedule),
      sources_(
          schedule.sources,
          [&](const Survey::Item& item) {
            const BufferRow& row = schedule.sources.tables().buffers[item.row];
            return item.part != nullptr && schedule.frozen.in_source[row.tensors[item.part->member]];
          },
          task_bytes),
      targets_(
          schedule.targets,
          [&](const Survey::Item& item) {
            return item.part != nullptr && schedule.is_frozen(item.row, item.part->member);
          },
          task_bytes) {}

Digest FrozenCheck::written(const Ledger& ledger) const {
  const std::vector<Account>& accounts = schedule_.books->accounts;
  Digest total;
  for (std::size_t index = 0; index < accounts.size(); ++index) {
    const Account& account = accounts[index];
    if (account.kind != Account::Kind::sent && schedule_.is_frozen(account.row, account.part->member)) {
      total += ledger.tallies()[index].digest;
    }
  }
  return total;
}

bool FrozenCheck::run(Device& device, std::span<const Location> buffers, const Ledger* last, Agreement& agreement) {
  Digest offered;
  std::int64_t objections = 0;
  const std::exception_ptr failure = Agreement::failure_of([&] {
    offered = total_of(sources_, device, buffers);
    if (last == nullptr || offered != sent_ || total_of(targets_, device, buffers) != written(*last)) ++objections;
  });
  agreement.add_up("checking the frozen tensors", failure, std::span(&objections, 1), agreement.deadline());
  sent_ = offered;
  return objections == 0;
}

}  // namespace reshard
