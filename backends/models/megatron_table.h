#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "backends/models/model.h"
#include "interface/layout/view.h"

namespace reshard {

/// One of Megatron's tensors before tensor parallelism cuts it.
struct MegatronParameter {
  /// They lie one under another, and tensor parallelism cuts each by itself: gate and up, say. There is at least one.
  std::vector<View> segments;
  std::vector<std::string> segment_names;  ///< One for each, if distributed checkpoints store them apart.
  DType dtype = DType::bf16;
  std::optional<std::size_t> tp_axis;
  bool padded = false;    ///< Its rows are a vocabulary. The view has no padding yet.
  bool or_whole = false;  ///< Ranks may also hold it uncut.
  /// Parameters that have the same number here differ only in their tensors' names and types, as experts do.
  std::size_t form = 0;
};

/// What a model's family says of Megatron. Names are those of the local layer spec on one rank that holds the whole
/// model, such as "language_model.decoder.layers.3.mlp.experts.local_experts.5.linear_fc1.weight".
class MegatronTable {
 public:
  /// `model` must outlive it. `hybrid` says whether Megatron holds it as a HybridModel or MambaModel.
  MegatronTable(const Model& model, bool hybrid);

  /// In the family's order.
  [[nodiscard]] std::span<const std::string> names() const;
  /// The place of `name` among them.
  [[nodiscard]] std::optional<std::size_t> find(std::string_view name) const;
  /// Views are worked out only here, so that a rank pays for no more than it holds.
  [[nodiscard]] MegatronParameter parameter(std::size_t place) const;

  /// The values that Megatron's arguments must have, where they are known. Nullopt allows any.
  [[nodiscard]] std::map<std::string, std::optional<std::int64_t>> settings() const;

 private:
  class Contents;

  std::shared_ptr<const Contents> contents_;
};

}  // namespace reshard
