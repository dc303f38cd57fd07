#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "interface/layout/tables.h"

namespace reshard {

class ViewParts;

/// A View says how one tensor, as a trainer or an engine holds it before any cut, is made of the hub's tensors. Each
/// function does what PyTorch's of that name would do to the elements. So Megatron's `linear_qkv` is
/// `View::concat({View(q), View(k), View(v)}, 0, kv_heads)`, and its `pieces` are those of any shard.
///
/// It is immutable and cheap to copy. Cutting it takes time for the parts that are hit, and not for the rest.
/// Functions throw InputError, with the sizes, if an axis or a size does not fit.
class View {
 public:
  /// All of `tensor`, as it is.
  explicit View(const Tensor& tensor);
  /// Elements that belong to no tensor.
  [[nodiscard]] static View padding(const Shape& shape);

  /// `views` one after another along `axis`. With `groups`, each is cut into so many equal parts, which take turns:
  /// a0 b0 a1 b1.
  [[nodiscard]] static View concat(const std::vector<View>& views, std::size_t axis, std::int64_t groups = 1);
  /// `views`, which have one shape, along a new axis.
  [[nodiscard]] static View stack(const std::vector<View>& views, std::size_t axis = 0);
  /// `views`, which have one shape, taking turns along `axis` index by index.
  [[nodiscard]] static View interleave(const std::vector<View>& views, std::size_t axis);

  /// Undoes concat: the views that have `sizes` along `axis`, over all `groups`.
  [[nodiscard]] std::vector<View> split(std::size_t axis, const Shape& sizes, std::int64_t groups = 1) const;
  /// Undoes stack: one index of `axis`, without that axis.
  [[nodiscard]] View select(std::size_t axis, std::int64_t index) const;
  /// Undoes interleave: the indices `first::step` of `axis`.
  [[nodiscard]] View every(std::size_t axis, std::int64_t step, std::int64_t first) const;

  [[nodiscard]] View narrow(std::size_t axis, Interval indices) const;
  /// Part `index` of `parts` equal ones along `axis`. If `segments` gives the sizes of stretches of that axis, such as
  /// gate and up, it has that part of each in turn.
  [[nodiscard]] View shard(std::size_t axis, std::int64_t parts, std::int64_t index, const Shape& segments = {}) const;
  [[nodiscard]] View transpose(std::size_t axis, std::size_t other) const;
  /// It may only add or drop axes of size 1.
  [[nodiscard]] View reshape(const Shape& to) const;
  /// With padding at the end of `axis`, which then has `size`.
  [[nodiscard]] View pad(std::size_t axis, std::int64_t size) const;
  /// For a tensor that is held less `addend`: the hub's elements are this view's plus `addend`.
  [[nodiscard]] View with_addend(float addend) const;

  /// The same view of other tensors, with one name for each of tensors(). It copies no geometry.
  [[nodiscard]] View renamed(std::vector<std::string> names) const;

  [[nodiscard]] const Shape& shape() const;
  /// The hub's tensors that it was made from, each once, in the order given. Cutting a view keeps them all.
  [[nodiscard]] const std::vector<Tensor>& tensors() const { return *tensors_; }

  /// What `box` of this view holds, when it lies in a buffer at `offset` with `strides`, or else row-major.
  /// Padding is left out, and no piece is empty.
  [[nodiscard]] std::vector<Piece> pieces(const Box& box, std::int64_t offset = 0, const Strides& strides = {}) const;
  /// The same for a piece of a tensor that has this view's shape, and no interleave.
  [[nodiscard]] std::vector<Piece> pieces_of(const Piece& held) const;
  /// The same as pieces(), with members that count in tensors().
  [[nodiscard]] std::vector<Slice> slices(const Box& box, std::int64_t offset = 0, const Strides& strides = {}) const;

  /// All of this view, row-major, with its padding listed. The shard has no ranks yet.
  [[nodiscard]] Shard as_shard() const;
  [[nodiscard]] Buffer as_buffer(std::string name, DType dtype) const;

 private:
  using Tensors = std::shared_ptr<const std::vector<Tensor>>;

  View(Tensors tensors, ViewParts parts);

  Tensors tensors_;
  std::shared_ptr<const ViewParts> parts_;
};

}  // namespace reshard
