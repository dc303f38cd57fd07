#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <tuple>
#include <vector>

#include "interface/device.h"
#include "resharder/catalog.h"

namespace reshard {

/// What one tally of an update stands for: elements of one piece of a target buffer.
struct Account {
  enum class Kind : std::uint8_t {
    sent,      ///< Packed for target ranks in other processes.
    received,  ///< Unpacked into a target rank here.
    kept,      ///< Copied straight from a source rank to a target rank here.
  };

  const Part* part = nullptr;
  std::int64_t elements = 0;
  int audience = 0;  ///< In Books::audiences.
  int row = 0;
  Kind kind = Kind::kept;
  /// Whether it goes into the model's digest. Of each element's replicas, just one does.
  bool counts = false;
};

/// A process's accounts, in the order of their tallies.
struct Books {
  std::vector<Account> accounts;
  std::vector<std::vector<int>> audiences;  ///< Sets of target ranks. Only what is sent has more than one.
  /// False if the target's boxes of some tensor overlap, so that no choice among them has each element once.
  bool add_up_to_model = true;
};

/// Opens the accounts while a schedule is made.
class Bookkeeper {
 public:
  Bookkeeper(const Catalog& target, Books& books) : target_(target), books_(books) {}

  /// Enters `elements` in `form`, a list of accounts that will be opened for many tensors. Returns their place in it.
  [[nodiscard]] int enter(std::vector<Account>& form, Account::Kind kind, const Part& part,
                          const std::vector<int>& ranks, std::int64_t elements);

  /// Opens the accounts of `form` for `tensor` in the target's `row`-th buffer. Returns the first one's tally.
  [[nodiscard]] std::int32_t open(const std::vector<Account>& form, int row, int tensor);

 private:
  using Counted = std::set<std::tuple<const Part*, int, int>>;  // With the rank, and the tensor's use.

  [[nodiscard]] const Counted& counted_of(int tensor);

  const Catalog& target_;
  Books& books_;
  std::map<std::vector<int>, int> audiences_;
  std::map<int, Counted> counted_;  // By the tensor's form.
};

}  // namespace reshard
