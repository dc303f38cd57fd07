#pragma once

#include <cstdint>
#include <vector>

#include "interface/layout/interleave.h"

// This is how a View is held: as parts that tile its shape.

namespace reshard {

/// Some indices along each axis of a view, and the elements of one hub tensor that lie there.
struct ViewPart {
  static constexpr int kPadding = -1;
  static constexpr int kNoAxis = -1;

  struct TensorAxis {
    Indices indices;
    int along = kNoAxis;  ///< The view's axis that it runs along. With none, it has one index.
  };

  int member = kPadding;
  std::vector<Indices> in_view;  ///< None is empty.
  std::vector<TensorAxis> in_tensor = {};
  float addend = 0;

  /// Keeps what lies at `kept` along the view's `axis`, and numbers those indices from 0. False if that is nothing.
  [[nodiscard]] bool crop(std::size_t axis, Indices kept);
};

/// The parts of a view, sorted along the axis that tells most of them apart, so that a cut along it skips the rest.
class ViewParts {
 public:
  /// Throws InputError if the shape is too large.
  ViewParts(Shape shape, std::vector<ViewPart> parts);

  [[nodiscard]] const Shape& shape() const { return shape_; }
  [[nodiscard]] const std::vector<ViewPart>& all() const { return parts_; }

  /// What lies in `box`, with indices that count from its corner.
  [[nodiscard]] std::vector<ViewPart> within(const Box& box) const;
  /// The same for the box that is whole but for `indices` of `axis`.
  [[nodiscard]] std::vector<ViewPart> within(std::size_t axis, Interval indices) const;

 private:
  Shape shape_;
  std::vector<ViewPart> parts_;
  std::size_t axis_ = 0;
  std::vector<std::int64_t> reach_;  ///< The last index along `axis_` of each part and all before it.
};

}  // namespace reshard
