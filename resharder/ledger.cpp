#include "resharder/ledger.h"

#include <algorithm>
#include <map>

#include <fmt/format.h>

#include "interface/digest.h"
#include "interface/fail.h"

namespace reshard {
namespace {

/// What one process knows of a tensor in one buffer of one target rank.
struct Statement {
  int rank = 0;
  int row = 0;
  Digest sent;
  Digest received;
};

}  // namespace

Ledger::Balance& Ledger::Balance::operator+=(const Balance& other) {
  surplus += other.surplus;
  model += other.model;
  miscounted += other.miscounted;
  return *this;
}

Ledger::Ledger(const Schedule& schedule)
    : schedule_(schedule), books_(schedule.books.value()), target_(schedule.targets.tables()) {
  constexpr std::uint64_t kRankKey = 1;
  constexpr std::uint64_t kRowKey = std::uint64_t{1} << 32;
  std::vector<Digest> of_audience;
  for (const std::vector<int>& ranks : books_.audiences) {
    Digest& sum = of_audience.emplace_back();
    for (const int rank : ranks) sum += digest::multiplier(kRankKey, rank);
  }
  std::vector<std::optional<std::uint64_t>> keys(target_.tensors.size());
  tallies_.reserve(books_.accounts.size());
  weights_.reserve(books_.accounts.size());
  for (const Account& account : books_.accounts) {
    std::optional<std::uint64_t>& key = keys[tensor_of(account)];
    if (!key) key = digest::key_of(target_.tensors[tensor_of(account)]);
    tallies_.push_back({*key});
    const Digest weight = of_audience[account.audience] * digest::multiplier(kRowKey, account.row);
    Digest& signed_weight = weights_.emplace_back();
    if (account.kind == Account::Kind::sent) signed_weight += weight;
    if (account.kind == Account::Kind::received) signed_weight -= weight;
  }
}

int Ledger::tensor_of(const Account& account) const {
  return target_.buffers[account.row].tensors[account.part->member];
}

void Ledger::clear(bool keeps_frozen) {
  for (std::size_t index = 0; index < tallies_.size(); ++index) {
    if (keeps_frozen && schedule_.is_frozen(books_.accounts[index].row, books_.accounts[index].part->member)) continue;
    tallies_[index] = {tallies_[index].key};
  }
}

Ledger::Balance Ledger::balance() const {
  Balance balance;
  for (std::size_t index = 0; index < tallies_.size(); ++index) {
    const Tally& tally = tallies_[index];
    const Account& account = books_.accounts[index];
    balance.surplus += tally.digest * weights_[index];
    if (account.counts) balance.model += tally.digest;
    if (tally.elements != account.elements) ++balance.miscounted;
  }
  return balance;
}

void Ledger::check_counts() const {
  for (std::size_t index = 0; index < tallies_.size(); ++index) {
    const Account& account = books_.accounts[index];
    if (tallies_[index].elements == account.elements) continue;
    fail<SystemError>("{} elements of {} were {} for target rank {}, and not {}", tallies_[index].elements,
                      target_.tensors[tensor_of(account)].name,
                      account.kind == Account::Kind::sent ? "packed" : "written",
                      fmt::join(books_.audiences[account.audience], ", "), account.elements);
  }
}

void Ledger::explain(Agreement& agreement) const {
  agreement.together("counting what was written", [&] { check_counts(); });

  std::vector<Digest> surplus(target_.tensors.size());
  for (std::size_t index = 0; index < tallies_.size(); ++index) {
    surplus[tensor_of(books_.accounts[index])] += tallies_[index].digest * weights_[index];
  }
  const std::optional<int> tensor = first_uneven(agreement, std::move(surplus));

  std::vector<Statement> own;
  for (std::size_t index = 0; index < tallies_.size(); ++index) {
    const Account& account = books_.accounts[index];
    if (tensor_of(account) != tensor || account.kind == Account::Kind::kept) continue;
    for (const int rank : books_.audiences[account.audience]) {
      Statement& statement = own.emplace_back(Statement{rank, account.row, {}, {}});
      (account.kind == Account::Kind::sent ? statement.sent : statement.received) = tallies_[index].digest;
    }
  }
  std::map<std::pair<int, int>, Statement> sums;
  for (const Statement& statement : agreement.gather_records<Statement>("comparing a tensor's digests", own)) {
    Statement& sum = sums[{statement.rank, statement.row}];
    sum.sent += statement.sent;
    sum.received += statement.received;
  }
  for (const auto& [place, sum] : sums) {
    if (!tensor || sum.sent == sum.received) continue;
    fail<SystemError>(
        "{} did not reach target rank {} as it was sent: its digest was {} when packed, and {} when written",
        target_.tensors[*tensor].name, place.first, to_string(sum.sent), to_string(sum.received));
  }
  fail<SystemError>("the digests of the update did not add up, though those of each tensor do");
}

std::optional<int> first_uneven(Agreement& agreement, std::vector<Digest> surplus) {
  agreement.add_up("looking for a tensor that differs", nullptr, std::span(surplus), agreement.deadline());
  const auto uneven = std::ranges::find_if(surplus, [](Digest digest) { return digest != Digest(); });
  if (uneven == surplus.end()) return std::nullopt;
  return static_cast<int>(uneven - surplus.begin());
}

}  // namespace reshard
