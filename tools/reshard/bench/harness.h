#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "bench/rank_buffers.h"
#include "commands.h"
#include "resharder/collective/collective.h"

namespace reshard::cli {

/// A BenchHarness times updates between ranks that this program holds itself. Every method is collective.
class BenchHarness {
 public:
  BenchHarness(const LiveArguments& arguments, const ProcessGroup& group, Collective& collective);

  /// This process's, or null.
  [[nodiscard]] const cuda::Gpu* gpu() const { return gpu_; }

  /// Assigns the ranks to the processes, and gives this one's target ranks their memory.
  /// Returns the source ranks that it is to host. Not collective.
  [[nodiscard]] std::vector<int> place(const Layout& source, const Layout& target);

  /// Connects, and runs the updates. Before each, the targets are filled with noise, and `train` is called.
  void run(const std::vector<std::unique_ptr<ShardSource>>& sources, const std::function<void()>& train = {});

  [[nodiscard]] const std::vector<RankBuffers>& targets() const { return targets_; }

  /// Process 0 prints the figures, and what was `read`, if anything.
  void report(const checkpoints::Checkpoint* read = nullptr);

 private:
  /// From barrier to barrier.
  template <class Action>
  double time(Action action);

  const LiveArguments& arguments_;
  ProcessGroup group_;
  Collective& collective_;
  const cuda::Gpu* gpu_ = nullptr;
  std::optional<Layout> source_;
  std::optional<Layout> target_;
  std::vector<RankBuffers> targets_;

  Report last_;
  double plan_seconds_ = 0;
  double seconds_ = 0;
  double floor_seconds_ = 0;
};

}  // namespace reshard::cli
