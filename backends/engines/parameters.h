#pragma once

#include <compare>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "backends/models/fusions.h"
#include "backends/models/model.h"
#include "interface/layout/builder.h"

// This is what the engines' layouts have in common: tensors are fused into parameters, and each rank holds a shard of
// those.

namespace reshard::engines {

/// What the family says of `engine`, whose field is `holder`. Throws InputError if it says nothing, or if the engine
/// has no place for a tensor of the model.
[[nodiscard]] Fusions fusions_for(const Model& model, std::string_view engine, std::string_view holder,
                                  const Fusions::Facts& facts);

/// That is the model's first weight.
[[nodiscard]] bool is_embedding(const Model& model, const FusedParameter& parameter);

/// A tied `embedding` under the head's name.
[[nodiscard]] FusedParameter as_head(const Model& model, FusedParameter embedding);

/// What one rank holds of a parameter.
struct ShardSpec {
  int ways = 1;  ///< Into how many parts a weight's `tp_axis` is cut. A KV head is never cut, but repeated.
  int part = 0;
  Interval slots = {};          ///< Of a stack of experts.
  std::int64_t vocabulary = 0;  ///< With its padding, for the embedding and the head.
  std::string_view key = "tp";  ///< What an error calls `ways`.

  auto operator<=>(const ShardSpec&) const = default;  // NOLINT(modernize-use-nullptr): it takes the 0 for a pointer.
};

enum class Unit : std::uint8_t { elements, blocks };

class TpSharder {
 public:
  /// Ranks are numbered with tp innermost, then pp, then dp.
  TpSharder(int tp, int pp, int dp = 1) : tp_(tp), pp_(pp), dp_(dp), builder_(std::int64_t{tp} * pp * dp) {}

  /// Gives `parameter` to the ranks of `stages`; `spec` is asked for each, by its number among a stage's dp x tp.
  /// A parameter in e4m3 is followed by its blocks' scales. Throws InputError if a tensor does not split evenly, or
  /// if a block would be split or shared.
  void add(const FusedParameter& parameter, Interval stages, const std::function<ShardSpec(int)>& spec);
  [[nodiscard]] Layout build() && { return std::move(builder_).build(); }

 private:
  using Holders = std::map<ShardSpec, std::vector<int>>;  ///< The ranks that hold each shard.

  /// What decides how a weight is cut: its shape, axis, heads and padding.
  using Form = std::tuple<Shape, std::optional<std::size_t>, std::int64_t, bool>;

  void add(const BufferLabel& label, const FusedParameter& parameter, const Holders& holders, Unit unit);

  int tp_;
  int pp_;
  int dp_;
  LayoutBuilder builder_;
  /// By the weights of one slot, the number of slots, the holders, and the unit.
  std::map<std::tuple<std::vector<Form>, std::int64_t, Holders, Unit>, int> shardings_;
};

}  // namespace reshard::engines
