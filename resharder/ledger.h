#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "resharder/agreement.h"
#include "resharder/schedule.h"

namespace reshard {

/// A process's tallies. They prove that each target rank wrote what the senders packed for it.
///
/// That takes one sum over all processes, of what was sent less what was received, with each target buffer of each rank
/// weighted by a number of its own. Only if it is not zero do the processes look for the tensor and the rank.
class Ledger {
 public:
  /// One process's part, or the sum of all.
  struct Balance {
    Digest surplus;
    Digest model;
    std::int64_t miscounted = 0;  ///< Tallies with more or fewer elements than the layouts give them.

    Balance& operator+=(const Balance& other);
    [[nodiscard]] bool is_even() const { return surplus == Digest() && miscounted == 0; }
  };

  /// Keeps a reference to `schedule`, which must have books.
  explicit Ledger(const Schedule& schedule);

  [[nodiscard]] std::span<Tally> tallies() { return tallies_; }
  [[nodiscard]] std::span<const Tally> tallies() const { return tallies_; }

  /// With `keeps_frozen`, the tallies of frozen tensors stay, so the digest and audits still cover them.
  void clear(bool keeps_frozen = false);
  [[nodiscard]] Balance balance() const;

  /// Collective, after an uneven balance. Throws a SystemError that names the tensor and the ranks.
  [[noreturn]] void explain(Agreement& agreement) const;

 private:
  [[nodiscard]] int tensor_of(const Account& account) const;
  void check_counts() const;

  const Schedule& schedule_;
  const Books& books_;
  const LayoutTables& target_;
  std::vector<Tally> tallies_;
  std::vector<Digest> weights_;
};

/// Collective. Adds up every process's `surplus` of each tensor, and returns the first tensor with any, if there is
/// one.
[[nodiscard]] std::optional<int> first_uneven(Agreement& agreement, std::vector<Digest> surplus);

}  // namespace reshard
