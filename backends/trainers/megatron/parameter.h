#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "backends/models/model.h"

namespace reshard::megatron {

/// A Parameter is one of Megatron's tensors before tensor parallelism cuts it: rows of logical tensors, one under
/// another.
class Parameter {
 public:
  /// The parameter whose first rows are `slot`'s. Nullopt if the model lacks that tensor, or if it lies
  /// further down in another parameter, as k does in `linear_qkv`.
  [[nodiscard]] static std::optional<Parameter> starting_with(const Model& model, const Slot& slot);

  /// The parameter of `layer` and `expert`, either of which may be Slot::kNone, whose name() is `name`.
  [[nodiscard]] static std::optional<Parameter> named(const Model& model, std::string_view name, int layer, int expert);

  /// Its name under the local layer spec, without the prefix for its layer or its expert.
  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] const Slot& slot() const { return slot_; }
  /// With any padding rows.
  [[nodiscard]] const Shape& shape() const { return shape_; }
  [[nodiscard]] DType dtype() const { return dtype_; }

  /// Adds rows of padding, as under a vocabulary, until there are `rows`.
  void pad_to(std::int64_t rows);

  /// The logical pieces in `box` of this parameter, when that box lies in memory at `offset` with `strides`.
  [[nodiscard]] std::vector<Piece> pieces(const Box& box, std::int64_t offset, const Strides& strides) const;

  /// Whether it can be cut into `parts`.
  [[nodiscard]] bool splits_into(std::int64_t parts) const;
  /// What each of `parts` ranks holds of it, if it splits.
  [[nodiscard]] Shape shard_shape(std::int64_t parts) const;
  /// The logical pieces of rank `index` of `parts`, when its shard lies in memory at `offset` with `strides`.
  [[nodiscard]] std::vector<Piece> shard_pieces(std::int64_t parts, std::int64_t index, std::int64_t offset,
                                                const Strides& strides) const;
  /// What rank `index` of `parts` holds, row-major. Throws InputError, naming `key`, if it does not split.
  [[nodiscard]] Buffer shard(std::string_view key, std::int64_t parts, std::int64_t index) const;

 private:
  struct Run {
    const Weight* weight;
    Interval rows;
  };

  Parameter() = default;

  std::string name_;
  Slot slot_;
  Shape shape_;
  DType dtype_ = DType::bf16;
  std::vector<Run> runs_;
  std::optional<std::size_t> axis_;  ///< What tensor parallelism cuts.
  std::int64_t blocks_ = 1;          ///< Equal blocks of rows that are each cut on their own: gate and up.
};

}  // namespace reshard::megatron
