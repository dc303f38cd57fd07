#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <reshard/layout.h>

// How a Layout is held. Models repeat a few cuts thousands of times, so a cut is stored once, with
// numbered members in place of tensors; each buffer names its cut and the tensors that stand in.

namespace reshard {

/// A Piece whose tensor is the buffer's `member`-th.
struct Part {
  int member = 0;
  Box box;
  std::int64_t offset = 0;
  Strides strides = {};

  bool operator==(const Part&) const = default;
};

/// A buffer as each of `ranks` holds it.
struct Share {
  std::vector<int> ranks;
  Shape shape;
  std::vector<Part> parts;
  std::vector<Interval> padding = {};

  bool operator==(const Share&) const = default;
};

/// How some tensors are dealt out to one buffer on each of some ranks.
struct Cut {
  std::vector<Shape> members;
  std::vector<Share> shares;

  bool operator==(const Cut&) const = default;
};

/// What a buffer is called, and how it is typed and delivered.
struct BufferLabel {
  std::string name;
  DType dtype = DType::f32;
  Delivery delivery = Delivery::shards;
  bool with_previous = false;

  auto operator<=>(const BufferLabel&) const = default;
};

struct BufferRow {
  BufferLabel label;
  int cut = 0;
  std::vector<int> tensors;  ///< One for each member of the cut.
};

/// A rank's buffers are the rows whose cut has a share for it, in this order.
/// In a built layout, ranks ascend within a share, no part is empty, and all strides are given.
struct LayoutTables {
  int ranks = 0;
  std::vector<Tensor> tensors;
  std::vector<Cut> cuts;
  std::vector<BufferRow> buffers;
  std::uint64_t digest = 0;  ///< Of all the above.
};

constexpr int kMaxRanks = 1 << 20;

[[nodiscard]] const LayoutTables& tables_of(const Layout& layout);

/// One of a rank's buffers. The pointers lead into the tables.
struct Holding {
  int index = 0;  ///< In LayoutTables::buffers.
  const BufferRow* row = nullptr;
  const Share* share = nullptr;

  [[nodiscard]] std::int64_t bytes() const;
};

/// Layout::buffers without the copying.
[[nodiscard]] std::vector<Holding> holdings(const Layout& layout, int rank);

/// The size of each rank's buffers, and of all.
[[nodiscard]] std::vector<std::int64_t> bytes_by_rank(const Layout& layout);
[[nodiscard]] std::int64_t total_bytes(const Layout& layout);

/// For each of `layout.tensors()`, the type that it is held in; the widest, if there are several.
[[nodiscard]] std::vector<DType> stored_types(const Layout& layout);

/// The one of fp32, bf16 and fp16 that most weights are held in: what a config calls the model's type.
[[nodiscard]] std::optional<DType> prevailing_type(const Layout& layout);

}  // namespace reshard
