// A DigestPlan says what each partial digest of an update stands for, so that the verifier can add them up.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <tuple>
#include <vector>

#include "interface/layout/tensor_index.h"

namespace reshard {

/// What one partial digest of an update stands for: elements of one piece of a target buffer.
struct DigestEntry {
  enum class Kind : std::uint8_t {
    sent,      ///< Packed for target ranks in other processes.
    received,  ///< Unpacked into a target rank here.
    kept,      ///< Copied straight from a source rank to a target rank here.
  };

  const Slice* slice = nullptr;
  std::int64_t elements = 0;
  int rank_set = 0;  ///< In DigestPlan::rank_sets.
  int row = 0;
  Kind kind = Kind::kept;
  /// Whether it goes into the model's digest. Of each element's replicas, just one does.
  bool counts = false;
};

/// A process's digest entries, in the order of their partial digests.
struct DigestPlan {
  std::vector<DigestEntry> entries;
  std::vector<std::vector<int>> rank_sets;  ///< Sets of target ranks. Only what is sent has more than one.
  /// False if the target's boxes of some tensor overlap, so that no choice among them has each element once.
  bool add_up_to_model = true;
};

/// Opens the digest entries while a schedule is made.
class DigestPlanBuilder {
 public:
  DigestPlanBuilder(const TensorIndex& target, DigestPlan& digest_plan) : target_(target), digest_plan_(digest_plan) {}

  /// Enters `elements` in `form`, a list of digest entries that will be opened for many tensors. Returns their place in
  /// it.
  [[nodiscard]] int enter(std::vector<DigestEntry>& form, DigestEntry::Kind kind, const Slice& slice,
                          const std::vector<int>& ranks, std::int64_t elements);

  /// Opens the digest entries of `form` for `tensor` in the target's `row`-th buffer. Returns the first one's partial
  /// digest.
  [[nodiscard]] std::int32_t open(const std::vector<DigestEntry>& form, int row, int tensor);

 private:
  using Counted = std::set<std::tuple<const Slice*, int, int>>;  // With the rank, and the tensor's use.

  [[nodiscard]] const Counted& counted_of(int tensor);

  const TensorIndex& target_;
  DigestPlan& digest_plan_;
  std::map<std::vector<int>, int> rank_sets_;
  std::map<int, Counted> counted_;  // By the tensor's form.
};

}  // namespace reshard
