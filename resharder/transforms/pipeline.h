#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <vector>

#include "resharder/collective/collective.h"
#include "resharder/plan/planner.h"
#include "resharder/transforms/transformed_source.h"
#include "resharder/update/updater.h"

namespace reshard::transforms {

/// What one process's part in preparing an update takes.
struct ExchangeStats {
  std::int64_t bytes_sent = 0;
  std::int64_t bytes_received = 0;
  Footprint memory = {};
};

/// A trainer as it looks once its tensors have been transformed. Its ranks work those out while they are read.
///
/// What a rank needs of the others for that, it gets when an update is prepared, in an *exchange*: a small update of
/// its own, from the trainer's ranks to their processes.
class Pipeline {
 public:
  using Exchange = std::function<ExchangeStats(Version, Stream)>;
  /// Collective. Connects the two ends of an exchange that covers `only`. What it sends is in host memory, unless it is
  /// `from_origins`: that is wherever the trainer has it.
  using Connect = std::function<Exchange(const Endpoints& endpoints, const Subset& only, bool from_origins)>;

  struct Release {
    void operator()(Pipeline* pipeline) const noexcept;
  };
  /// At its end, releases the origins that an update has not.
  using Hold = std::unique_ptr<Pipeline, Release>;

  /// Transforms nothing yet. `origins` are the ranks of `layout` in this `process`, and must outlive it.
  /// Without a `gpu_device`, their memory must be on the host.
  Pipeline(Layout layout, Subset only, const RankPlacement& placement, int process,
           std::span<ShardSource* const> origins, int threads, std::unique_ptr<TransformDevice> gpu_device);
  Pipeline(const Pipeline&) = delete;
  Pipeline& operator=(const Pipeline&) = delete;

  [[nodiscard]] const Layout& layout() const { return layout_; }
  /// The tensors of layout() that an update covers.
  [[nodiscard]] const Subset& only() const { return only_; }
  /// They stand in for the origins, and release them.
  [[nodiscard]] std::vector<ShardSource*> sources();
  /// Of the last prepare().
  [[nodiscard]] ExchangeStats traffic() const { return traffic_; }

  /// Makes its memory, once all passes are there.
  void open() { workspace_.open(); }
  /// Collective, after that.
  void connect(const Connect& connect);
  /// Collective. Acquires the origins, and does all that must be done before the sources can be read.
  /// Work on `stream` may still be writing their memory.
  [[nodiscard]] Hold prepare(Version version, Collective& collective, Device& device, Stream stream);

 private:
  friend class Pass;
  class EarlierRank;
  class WorkspaceSink;

  /// A task that each process does alone, or an exchange.
  struct Step {
    std::function<void()> task = {};
    std::vector<std::unique_ptr<ShardSource>> senders = {};
    std::unique_ptr<Sink> receiver = {};
    Subset only = {};
    bool from_origins = false;
    Exchange exchange = {};
  };

  /// Brings what `wanted`, whose ranks are the processes, holds of the present layout to some `bytes` of the workspace.
  void add_exchange(const Layout& wanted, std::vector<Interval> bytes, bool from_origins);
  /// After these, the GPU is given some `bytes` of the workspace, if it has any of the weights.
  void add_tasks(std::vector<std::function<void()>> tasks, Interval bytes);

  Layout layout_;
  Subset only_;
  std::vector<int> process_of_rank_;
  int processes_;
  int process_;
  int threads_;
  int own_rows_;  ///< How many of the layout's buffers are the origins' own.
  Workspace workspace_;
  std::deque<TransformedSource> ranks_;
  ExchangeStats traffic_;
  std::vector<Step> steps_;
};

}  // namespace reshard::transforms
