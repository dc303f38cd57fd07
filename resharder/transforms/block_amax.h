#pragma once

#include <string>
#include <vector>

#include "backends/devices/cpu/cpu_device.h"
#include "resharder/transforms/formula_view.h"

namespace reshard::transforms {

/// Finds the largest magnitude that each of this process's views has in each of its blocks: in one launch for those
/// that are on the GPU, and on the CPU's threads for the rest. To those it is a source, with a buffer for each view.
class BlockAmax final : private ReadableSource {
 public:
  /// It keeps a reference to `workspace`.
  BlockAmax(Workspace& workspace, int threads) : workspace_(workspace), threads_(threads) {}

  /// Returns where run() leaves the maxima in the workspace, as bf16 and row-major. `name` is the matrix's.
  [[nodiscard]] std::int64_t add(const FormulaView& view, std::string name);
  /// Follows the last add().
  void close();

  /// Throws InputError, naming the matrix and the block, for a value that is not finite.
  void run();

 private:
  struct Job {
    FormulaView view;
    std::string name;
    std::int64_t maxima;
  };

  void run_on_gpu() const;
  void run_on_cpu();
  void require_finite(const Job& job) const;

  [[nodiscard]] const Layout& layout() const override;
  [[nodiscard]] int rank() const override { return 0; }
  void read(std::size_t buffer, std::int64_t offset, std::span<std::byte> into) const override;

  Workspace& workspace_;
  int threads_;
  std::vector<Job> jobs_;
  std::int64_t placed_ = 0;        ///< Where the GPU's list is in the workspace.
  std::vector<Location> buffers_;  ///< The workspace, and then the jobs.
  std::vector<Copy> copies_;       ///< One for each row of blocks.
  std::unique_ptr<Device> cpu_;
};

}  // namespace reshard::transforms
