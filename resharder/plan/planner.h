// The Planner matches a source layout to a target layout, and finds the route of each box, hop by hop.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "interface/layout/tensor_index.h"
#include "interface/pass.h"
#include "resharder/plan/proof.h"

namespace reshard {

/// Where the ranks run.
struct RankPlacement {
  std::vector<int> source_process;
  std::vector<int> target_process;
  std::vector<int> host;  ///< Of each process.

  /// Rank r of either side runs on process r mod `processes`, all on one host.
  [[nodiscard]] static RankPlacement colocated(int source_ranks, int target_ranks, int processes);
  /// The source has the first `source_processes`, and the target those after them.
  [[nodiscard]] static RankPlacement separate(int source_ranks, int target_ranks, int source_processes,
                                              int target_processes);
};

/// One box of a tensor, on its way from one source rank to the target ranks that hold it alike.
struct Route {
  Box box;
  TensorIndex::Replica source;
  const Slice* target = nullptr;
  std::vector<int> target_ranks;
  Path path;
};

/// The bytes that one rank sends to another in an update.
struct Flow {
  int source_rank = 0;
  int target_rank = 0;
  std::int64_t bytes = 0;
};

/// The bytes that travel along each path in an update, counted once however many read them.
using BytesByPath = std::map<Path, std::int64_t>;

/// Decides who sends what to whom. It does no I/O, and every process that is given the same
/// arguments finds the same routes, so each can work out its own part alone.
class Planner {
 public:
  /// Throws InputError unless every target element would be written exactly once.
  Planner(const Layout& source, const Layout& target, RankPlacement placement, const Subset& subset = {});

  [[nodiscard]] const TensorIndex& source() const { return source_; }
  [[nodiscard]] const TensorIndex& target() const { return target_; }
  [[nodiscard]] const RankPlacement& placement() const { return placement_; }

  /// The source's number for a target tensor, or kNotCovered.
  [[nodiscard]] int source_tensor(int target_tensor) const { return source_tensors_[target_tensor]; }
  /// Whether an update writes to this target buffer.
  [[nodiscard]] bool covers(const BufferRow& row) const;

  /// Equal for members of target buffers that have the same routes.
  using Pattern = std::tuple<int, int, int>;
  [[nodiscard]] Pattern pattern(const BufferRow& row, int member) const;

  /// The routes into a covered member of a target buffer; if `process` is given, only those that touch it.
  [[nodiscard]] std::vector<Route> routes(const BufferRow& row, int member, std::optional<int> process = {}) const;

  /// Every pair of ranks with bytes between them, by source and then target; or those that touch `process`.
  /// The same walk over the routes can add up their bytes by path, in `traffic`.
  [[nodiscard]] std::vector<Flow> flows(std::optional<int> process = {}, BytesByPath* traffic = nullptr) const;

 private:
  /// The target ranks that have a box in the same place of a buffer, whatever else is in it, as with a KV head that is
  /// fused with different query heads. `slice` is the first shard's.
  struct TargetBox {
    const Slice* slice = nullptr;
    std::vector<int> ranks;
  };

  [[nodiscard]] std::vector<TargetBox> target_boxes_of(const BufferRow& row, int member) const;
  [[nodiscard]] std::optional<std::size_t> nearby(std::span<const TensorIndex::Replica> replicas, int target_rank,
                                                  std::size_t turn) const;
  void append_routes(const Box& box, const TensorIndex::Region& region, std::size_t turn, const TargetBox& target,
                     std::vector<Route>& routes) const;

  TensorIndex source_;
  TensorIndex target_;
  RankPlacement placement_;
  std::vector<int> source_tensors_;
};

/// Where a reader may pass a bucket on to. The sender serves the rest.
enum class Relays : std::uint8_t { nowhere, within_hosts, anywhere };

/// How a bucket travels along `path`, given each process's `host`. It enters a host once, at one reader, who hands it
/// to the others there and to the next host. So no link carries it twice, however many read it. Each process sends in
/// at most one of the hops, and the first hop is the sender's.
[[nodiscard]] std::vector<Path> hops_of(const Path& path, std::span<const int> host, Relays relays = Relays::anywhere);

}  // namespace reshard
