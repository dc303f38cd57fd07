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

#include "backends/models/model.h"
#include "interface/layout/builder.h"

// This is what the engines' layouts have in common: tensors are fused into parameters, and each rank holds a shard of
// those.

namespace reshard::engines {

/// The parameter `name` holds `roles`, one under another. It is named like the first of them, with
/// `name` in place of `replaces` and all that follows up to ".weight" or ".bias".
struct Fusion {
  std::vector<Role> roles;
  std::string_view replaces;
  std::string_view name;
};

/// If it begins with a routed expert's tensor, it is a stack of slots that each have as many tensors as that expert.
struct FusedParameter {
  std::string name;
  std::vector<const Weight*> weights;
  DType dtype = DType::bf16;
};

/// The model's parameters, in its order. Of the fusions that have a role, the first whose tensors all exist applies.
/// Other tensors keep their names. A tied head is not among them.
[[nodiscard]] std::vector<FusedParameter> fuse(const Model& model, std::span<const Fusion> fusions);

/// What one rank holds of a parameter.
struct ShardSpec {
  int ways = 1;  ///< Into how many parts the role's parallel axis is cut. A KV head is never cut, but repeated.
  int part = 0;
  Interval slots = {};          ///< Of a stack of experts.
  std::int64_t vocabulary = 0;  ///< With its padding, for the embedding and the head.
  std::string_view key = "tp";  ///< What an error calls `ways`.

  auto operator<=>(const ShardSpec&) const = default;  // NOLINT(modernize-use-nullptr): it takes the 0 for a pointer.
};

class TpSharder {
 public:
  /// Ranks are numbered with tp innermost, then pp, then dp.
  TpSharder(const Model& model, int tp, int pp, int dp = 1)
      : sizes_(model.dimensions()), tp_(tp), pp_(pp), dp_(dp), builder_(std::int64_t{tp} * pp * dp) {}

  /// Gives `parameter` to the ranks of `stages`; `spec` is asked for each, by its number among a stage's dp x tp.
  /// A parameter in e4m3 is followed by its blocks' scales. Throws InputError if a tensor does not split evenly, or
  /// if a block would be split or shared.
  void add(const FusedParameter& parameter, Interval stages, const std::function<ShardSpec(int)>& spec);
  [[nodiscard]] Layout build() && { return std::move(builder_).build(); }

 private:
  using Holders = std::map<ShardSpec, std::vector<int>>;  ///< The ranks that hold each shard.
  enum class Unit : std::uint8_t { elements, blocks };

  void add(const BufferLabel& label, std::span<const Weight* const> weights, const Holders& holders, Unit unit);
  [[nodiscard]] Shard shard(std::span<const Weight* const> weights, const ShardSpec& spec, Unit unit) const;
  [[nodiscard]] Box slice(const Weight& weight, const ShardSpec& spec) const;

  Dimensions sizes_;
  int tp_;
  int pp_;
  int dp_;
  LayoutBuilder builder_;
  /// By the first tensor's role, whether it is a bias, the number of tensors, the holders, and the unit.
  std::map<std::tuple<Role, bool, std::size_t, Holders, Unit>, int> shardings_;
};

}  // namespace reshard::engines
