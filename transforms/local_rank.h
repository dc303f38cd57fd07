#pragma once

#include <string>
#include <vector>

#include "interface/layout_tables.h"
#include "transforms/patch.h"

namespace reshard::transforms {

/// A source rank in this process: its own buffers, and after them those that are made from them.
class LocalRank final : public ReadableSource {
 public:
  /// `layout` is the one that lists them all. It keeps a reference to each argument.
  LocalRank(ShardSource& origin, const Layout& layout, Workspace& workspace);

  /// Adds a buffer that is worked out as it is read: the results of `patches`, each row-major, end to end.
  void add(std::string tensor, DType dtype, std::vector<Patch> patches);
  /// Adds one that is some bytes of the workspace.
  void add(Interval kept);

  /// A `part` of a matrix in one of its buffers, which has type `dtype` and is not in the workspace.
  [[nodiscard]] Patch patch_of(std::size_t buffer, DType dtype, const Part& part);

  /// Acquires the origin, and checks its memory, until release().
  void hold(Version version);
  /// Whether some patch's weights are on the GPU, while it is held.
  [[nodiscard]] bool uses_gpu() const;

  [[nodiscard]] const Layout& layout() const override { return layout_; }
  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] std::span<const ConstMemory> acquire(Version /*version*/) override { return memory_; }
  void confirm() override { origin_.confirm(); }
  void release() noexcept override;
  void read(std::size_t buffer, std::int64_t offset, std::span<std::byte> into) const override;
  [[nodiscard]] bool run(std::size_t buffer, const Copy& copy, std::byte* to, bool bypass_cache,
                         std::span<Tally> tallies) const override;
  [[nodiscard]] const PlacedFormula* formulas_on_gpu(std::size_t buffer) const override;

 private:
  /// Its patches all read one of the rank's own buffers.
  struct Made {
    std::string tensor = {};
    DType dtype = DType::f32;
    std::vector<Patch> patches = {};
    std::int64_t placed = 0;  ///< Where their formulas are in the workspace, for a GPU.
    Interval kept = {};

    [[nodiscard]] bool is_on_gpu() const { return !patches.empty() && patches.front().is_on_gpu(); }
    void make(std::int64_t offset, Memory into, Outlet& outlet) const;
    /// Makes the elements `range` of a patch: a row's tail, whole rows, and a row's head.
    void make_range(const Patch& patch, Interval range, std::byte* to, Outlet& outlet) const;
  };

  [[nodiscard]] const Made& made(std::size_t buffer) const { return made_[buffer - own_.size()]; }

  ShardSource& origin_;
  const ReadableSource* readable_;
  Layout promised_;
  int rank_;
  std::string name_;
  std::vector<Holding> own_;
  std::vector<std::int64_t> sizes_;  ///< Of those, in bytes.
  std::vector<Held> held_;           ///< Likewise.
  std::vector<bool> has_patches_;    ///< Likewise.
  const Layout& layout_;
  Workspace& workspace_;
  std::vector<ConstMemory> memory_;
  std::vector<Made> made_;
  bool is_held_ = false;
};

}  // namespace reshard::transforms
