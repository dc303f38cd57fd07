#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <reshard/layout.h>

// These tables are how a Layout is held. Models repeat a few shardings thousands of times, so a sharding is stored
// once, with numbered members in place of tensors; each buffer names its sharding and the tensors that stand in.

namespace reshard {

/// A Piece whose tensor is the buffer's `member`-th.
struct Slice {
  int member = 0;
  Box box;
  std::int64_t offset = 0;
  Strides strides = {};
  Interleave interleave = {};
  float addend = 0;

  bool operator==(const Slice&) const = default;
};

[[nodiscard]] Slice to_slice(int member, const Piece& piece);
[[nodiscard]] Piece to_piece(Tensor tensor, Slice slice);

/// Throws InputError unless `slice`, which is not empty, has strides and lies within so many `elements`.
void check_within_buffer(const Slice& slice, std::int64_t elements);

/// Appends the ranges of its buffer that `slice` occupies, in elements. It has strides, and is not empty.
void append_runs(const Slice& slice, std::vector<Interval>& runs);

/// A buffer as each of `ranks` holds it.
struct Shard {
  std::vector<int> ranks;
  Shape shape;
  std::vector<Slice> slices;
  std::vector<Interval> padding = {};

  bool operator==(const Shard&) const = default;
};

/// How some tensors are dealt out to one buffer on each of some ranks.
struct Sharding {
  std::vector<Shape> members;
  std::vector<Shard> shards;

  bool operator==(const Sharding&) const = default;
};

/// What a buffer is called, and how it is typed and delivered.
struct BufferLabel {
  std::string name;
  DType dtype = DType::f32;
  Delivery delivery = Delivery::shards;
  bool with_previous = false;

  auto operator<=>(const BufferLabel&) const = default;
};

[[nodiscard]] inline BufferLabel label_of(const Buffer& buffer) {
  return {buffer.name, buffer.dtype, buffer.delivery, buffer.with_previous};
}

struct BufferRow {
  BufferLabel label;
  int sharding = 0;
  std::vector<int> tensors;  ///< One for each member of the sharding.
};

/// A rank's buffers are the rows whose sharding has a shard for it, in this order.
/// In a built layout, ranks ascend within a shard, no slice is empty, and all strides are given.
struct LayoutTables {
  int ranks = 0;
  std::vector<Tensor> tensors;
  std::vector<Sharding> shardings;
  std::vector<BufferRow> buffers;
  std::uint64_t digest = 0;  ///< Of all the above.
  /// For each tensor, that of its slices which have one. Empty if no slice has.
  std::vector<Interleave> interleaves;
  /// For each tensor, whether some slice of it has an addend. Empty if no slice has.
  std::vector<bool> addends;

  [[nodiscard]] Interleave interleave_of(int tensor) const {
    return interleaves.empty() ? Interleave() : interleaves[tensor];
  }
  [[nodiscard]] bool has_addend(int tensor) const { return !addends.empty() && addends[tensor]; }
};

constexpr int kMaxRanks = 1 << 20;

[[nodiscard]] const LayoutTables& tables_of(const Layout& layout);

/// One of a rank's buffers. The pointers lead into the tables.
struct LocalBuffer {
  int index = 0;  ///< In LayoutTables::buffers.
  const BufferRow* row = nullptr;
  const Shard* shard = nullptr;

  [[nodiscard]] std::int64_t bytes() const;
};

struct TensorElement {
  int tensor = 0;  ///< Its number in the layout.
  Shape index;
};

/// What a buffer has at the byte `offset`; nullopt for padding. It is for error messages, and not fast.
[[nodiscard]] std::optional<TensorElement> element_at(const LocalBuffer& local_buffer, std::int64_t offset);

/// Layout::buffers without the copying.
[[nodiscard]] std::vector<LocalBuffer> local_buffers(const Layout& layout, int rank);

/// The size of each rank's buffers, and of all.
[[nodiscard]] std::vector<std::int64_t> bytes_by_rank(const Layout& layout);
[[nodiscard]] std::int64_t total_bytes(const Layout& layout);

/// For each of `layout.tensors()`, the type that it is held in; the widest, if there are several.
[[nodiscard]] std::vector<DType> stored_types(const Layout& layout);

/// The one of fp32, bf16 and fp16 that most weights are held in: what a config calls the model's type.
[[nodiscard]] std::optional<DType> prevailing_type(const Layout& layout);

}  // namespace reshard
