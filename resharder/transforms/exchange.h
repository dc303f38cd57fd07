#pragma once

#include <functional>
#include <map>
#include <utility>
#include <vector>

#include "interface/formula.h"
#include "interface/layout/geometry.h"
#include "resharder/plan/schedule.h"
#include "resharder/transforms/derived_layout.h"

namespace reshard {

/// Hands out the bytes of the workspace while transforms are planned.
class WorkspaceAllocator {
 public:
  /// Returns the first of them, which is aligned to 16, for any type and vector.
  [[nodiscard]] std::int64_t reserve(std::int64_t elements, DType dtype) {
    return std::exchange(size_, round_up(size_ + elements * size_of(dtype), 16));
  }
  [[nodiscard]] std::int64_t size() const { return size_; }

 private:
  std::int64_t size_ = 0;
};

/// A small update among the trainer's processes, which comes before the weights are streamed. It brings each process's
/// workspace what that needs of the others to transform its own slices.
struct Exchange {
  /// Where one of the layouts' buffers really is.
  struct Place {
    std::int64_t offset = 0;                  ///< In the workspace,
    std::optional<std::int32_t> source = {};  ///< unless it is the source's buffer with this number.
  };

  Layout source;              ///< Its ranks are those of the connection's source.
  Layout target;              ///< Its ranks are the processes.
  std::vector<Place> places;  ///< Of this process's buffers in the two, as a schedule would number them.

  RankPlacement placement;
  int process = 0;

  /// The schedule of any process. That of this one names the places, with the `workspace` as a numbered buffer.
  /// `options` are those of the update itself. Throws InputError if the source lacks something.
  [[nodiscard]] Schedule schedule(int of_process, ScheduleOptions options, std::int32_t workspace) const;
};

/// Lists what each process is to fetch. Every process makes the same calls, whatever ranks it has.
class ExchangeBuilder {
 public:
  /// For a box that this process has of a matrix: where in the workspace the box that goes with it will be, row-major.
  using Fetched = std::function<std::int64_t(const Box&)>;

  /// Keeps references to both.
  ExchangeBuilder(const SourceRanks& source, WorkspaceAllocator& workspace);

  /// Brings each process the boxes of `tensor` that go with its own of `matrix`. The result is valid until build().
  [[nodiscard]] Fetched fetch(int matrix, const Tensor& tensor, DType dtype, const BoxMap& boxes);
  [[nodiscard]] bool is_empty() const { return fetched_.empty(); }

  /// `source` has the tensors, and `places` are those of its buffers in this process.
  [[nodiscard]] Exchange build(Layout source, std::vector<Exchange::Place> places) &&;

 private:
  /// A sharding of the target, and where this process's boxes lie in its shard, in elements.
  struct Needs {
    int sharding = 0;
    std::int64_t elements = 0;
    std::map<Box, std::int64_t> offsets;
  };

  [[nodiscard]] Needs needs_of(int matrix, const Shape& shape, const BoxMap& boxes);

  const SourceRanks& source_;
  WorkspaceAllocator& workspace_;
  LayoutBuilder target_;
  std::vector<Exchange::Place> fetched_;
  /// By the matrix's form, the map's name, and the tensor's shape.
  std::map<std::tuple<int, std::string_view, Shape>, Needs> needs_;
};

}  // namespace reshard
