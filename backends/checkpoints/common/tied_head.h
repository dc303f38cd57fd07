// This keeps a head that is tied to the embedding from coming out as a second tensor.
#pragma once

#include <map>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "backends/checkpoints/common/contents.h"
#include "backends/models/config.h"
#include "backends/models/hub/name_pattern.h"

namespace reshard::checkpoints {

constexpr std::string_view kHeadName = "lm_head.weight";

/// Whether `name` is that of a head or an embedding, which may be tied to each other.
[[nodiscard]] bool may_be_tied(const std::string& name);

/// Makes a head that is tied to the embedding come out once, as the embedding. Trainers store it twice, or once
/// under either name, and need not cut the two alike. Other tied copies, such as T5's of `shared`, are dropped too.
class TiedHead {
 public:
  using Held = std::vector<std::pair<int, StoredBuffer>>;

  explicit TiedHead(const Config& config);

  /// Sees each buffer. Returns true if it keeps this one back, since it is part of a tensor that may be tied.
  [[nodiscard]] bool hold(int rank, const StoredBuffer& stored);

  [[nodiscard]] bool holds_head() const { return !head_.empty(); }

  /// What was kept back and is still needed, with its ranks: nothing, if the head repeats the embedding.
  /// Throws InputError if the config says that they are tied, but they differ.
  [[nodiscard]] Held release(const std::set<std::string>& excluded) &&;

 private:
  /// Patterns of whole names. A layer's number in `original` is that in `copy`, or a lower one.
  struct Tie {
    hub::NamePattern copy;
    hub::NamePattern original;
  };
  using Copies = std::map<std::string, hub::NamePattern::Match>;

  [[nodiscard]] bool is_named(hub::NamePattern Tie::*side, const std::string& name) const;
  /// Whether each of `copies` equals its original in `layer`.
  [[nodiscard]] bool repeats(const Copies& copies, const hub::NamePattern& original, int layer) const;
  [[nodiscard]] Held release_head(const std::set<std::string>& excluded);

  std::string config_name_;
  bool known_family_;
  bool tied_;
  /// transformers 4 leaves the flag out when it is true, and we know only our own families' defaults.
  bool perhaps_tied_;
  Held head_;
  std::map<std::string, Held> embeddings_;
  std::vector<Tie> ties_;                ///< Of those other copies.
  std::map<std::string, Held> of_ties_;  ///< The buffers of copies and originals.
};

}  // namespace reshard::checkpoints
