// A Layout says which parts of a model each rank holds, and where in its buffers they lie.
#pragma once

#include <compare>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include <reshard/box.h>
#include <reshard/dtype.h>

namespace reshard {

/// A logical tensor, named and shaped as in the model's Hugging Face checkpoint.
struct Tensor {
  std::string name;
  Shape shape;

  bool operator==(const Tensor&) const = default;
};

/// Lets a piece have every n-th index of an axis. Its box and strides then have one axis more than its tensor, whose
/// `axis` counts as two, of sizes [size / ways, ways]. So the odd columns of a [4, 6] are the box [0:4, 0:3, 1:2] with
/// the interleave {1, 2}. All the interleaved pieces of a tensor, on both sides, must agree in this.
struct Interleave {
  std::int64_t axis = 0;
  std::int64_t ways = 1;

  auto operator<=>(const Interleave&) const = default;
};

/// A box of one logical tensor, and where it lies in a buffer. In elements, the box's first corner
/// is at `offset`, and a step along axis k adds `strides[k]`.
struct Piece {
  Tensor tensor;
  Box box;
  std::int64_t offset = 0;
  Strides strides = {};  ///< Empty means row-major with no gaps.
  Interleave interleave = {};
  /// The tensor's elements are the buffer's plus this, rounded to the buffer's type. Only a source may have one.
  float addend = 0;

  bool operator==(const Piece&) const = default;
};

/// How a sink receives a buffer. Sources ignore it.
enum class Delivery : std::uint8_t {
  shards,   ///< Written in place, into memory that the sink lends.
  tensors,  ///< Assembled in reshard's memory and handed to Sink::take, in a group with its neighbours.
};

/// One stretch of a rank's memory, such as a parameter, and what it holds.
struct Buffer {
  std::string name;
  DType dtype = DType::f32;
  Shape shape;
  std::vector<Piece> pieces;
  /// Ranges of elements that belong to no tensor. A sink gets zeros there, and must list as padding
  /// all that its pieces leave out. A source need not.
  std::vector<Interval> padding = {};
  Delivery delivery = Delivery::shards;
  /// With Delivery::tensors: arrive in the same group as the buffer before this one.
  bool with_previous = false;

  /// A buffer named like `tensor` that holds just `box` of it, row-major.
  [[nodiscard]] static Buffer holding(const Tensor& tensor, const Box& box, DType dtype);

  [[nodiscard]] std::int64_t bytes() const;
  bool operator==(const Buffer&) const = default;
};

struct LayoutTables;

/// Which parts of a model every rank of one side holds. It is immutable, has no addresses, and is
/// cheap to copy. Equal boxes of a tensor, on several ranks or twice on one, are replicas.
class Layout {
 public:
  /// `ranks[r]` lists rank r's buffers. Throws InputError if a piece leaves its tensor or its buffer,
  /// or if a tensor has two shapes.
  explicit Layout(const std::vector<std::vector<Buffer>>& ranks);

  /// Reads what to_json() wrote, in this or any earlier release. Throws InputError.
  [[nodiscard]] static Layout from_json(std::string_view text);
  [[nodiscard]] std::string to_json() const;

  [[nodiscard]] int ranks() const;
  [[nodiscard]] const std::vector<Tensor>& tensors() const;

  /// Rank `rank`'s buffers in their given order, with strides spelled out and empty pieces dropped.
  [[nodiscard]] std::vector<Buffer> buffers(int rank) const;

  /// Whether both describe the same buffers, and were built alike.
  bool operator==(const Layout& other) const;

 private:
  friend class LayoutBuilder;
  friend const LayoutTables& tables_of(const Layout& layout);
  explicit Layout(std::shared_ptr<const LayoutTables> tables);

  std::shared_ptr<const LayoutTables> tables_;
};

}  // namespace reshard
