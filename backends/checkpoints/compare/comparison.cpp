#include "backends/checkpoints/compare/comparison.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <utility>

#include <Eigen/Core>

#include "interface/layout/casts.h"
#include "interface/layout/geometry.h"
#include "interface/layout/interleave.h"
#include "interface/support/small_floats.h"

namespace reshard {
namespace {

// Large enough for reads to be cheap, and small enough for a tile to stay in a core's cache.
constexpr std::int64_t kTileElements = std::int64_t{1} << 16;
constexpr std::int64_t kSquareTileSide = 512;

using Mask = Eigen::Array<bool, Eigen::Dynamic, 1>;
using Tiles = Both<const StoredBox*>;

template <class Stored, class Convert = std::identity>
void decode_as(const std::byte* bytes, std::span<double> values, Convert convert = {}) {
  for (std::size_t index = 0; index < values.size(); ++index) {
    Stored stored;
    std::memcpy(&stored, bytes + index * sizeof stored, sizeof stored);
    values[index] = static_cast<double>(convert(stored));
  }
}

/// Reads `values.size()` elements from `bytes`, which need no alignment. A complex number gives its modulus.
void decode(DType dtype, const std::byte* bytes, std::span<double> values) {
  switch (dtype) {
    case DType::f32:
      return decode_as<float>(bytes, values);
    case DType::bf16:
      return decode_as<std::uint16_t>(bytes, values, [](auto bits) { return to_float(DType::bf16, bits); });
    case DType::f16:
      return decode_as<std::uint16_t>(bytes, values, [](auto bits) { return to_float(DType::f16, bits); });
    case DType::f64:
      return decode_as<double>(bytes, values);
    case DType::f8_e4m3:
    case DType::f8_e5m2:
    case DType::f8_e8m0:
      return decode_as<std::uint8_t>(bytes, values, [dtype](auto bits) { return to_float(dtype, bits); });
    case DType::i8:
      return decode_as<std::int8_t>(bytes, values);
    case DType::i16:
      return decode_as<std::int16_t>(bytes, values);
    case DType::i32:
      return decode_as<std::int32_t>(bytes, values);
    case DType::i64:
      return decode_as<std::int64_t>(bytes, values);
    case DType::u8:
    case DType::boolean:
      return decode_as<std::uint8_t>(bytes, values);
    case DType::u16:
      return decode_as<std::uint16_t>(bytes, values);
    case DType::u32:
      return decode_as<std::uint32_t>(bytes, values);
    case DType::u64:
      return decode_as<std::uint64_t>(bytes, values);
    case DType::c64:
      return decode_as<std::array<float, 2>>(bytes, values, [](auto parts) { return std::hypot(parts[0], parts[1]); });
  }
}

/// Whether decode() can give one double for two different values.
bool is_wider_than_double(DType dtype) { return dtype == DType::i64 || dtype == DType::u64 || dtype == DType::c64; }

template <class Narrow>
bool is_cast_to(std::span<const double> wide, std::span<const double> narrow) {
  return std::ranges::equal(wide, narrow, [](double from, double to) {
    if (std::isfinite(from) && !std::isfinite(to)) return false;
    return static_cast<float>(Narrow(static_cast<float>(from))) == to || (std::isnan(from) && std::isnan(to));
  });
}

/// Whether `narrow` is what a cast of `wide` to `dtype`, which is bf16 or f16, would give.
bool is_cast_of(std::span<const double> wide, std::span<const double> narrow, DType dtype) {
  return dtype == DType::bf16 ? is_cast_to<Eigen::bfloat16>(wide, narrow) : is_cast_to<Eigen::half>(wide, narrow);
}

/// The sizes of the tiles: whole rows if they fit, but squares if a side is stored transposed.
Shape tile_sizes(const Shape& shape, const Both<StoredTensor>& tensors) {
  const auto fill = [&](std::int64_t elements, std::optional<std::size_t> across) {
    Shape sizes(shape.size());
    for (std::size_t axis = shape.size(); axis-- > 0;) {
      sizes[axis] = std::min(shape[axis], axis == across ? kSquareTileSide : elements);
      if (axis != across) elements /= sizes[axis];
    }
    return sizes;
  };
  Shape rows = fill(kTileElements, std::nullopt);
  for (const StoredTensor& tensor : tensors) {
    const Slice& slice = tensor.regions.front().front().slice;
    for (std::size_t axis = 0; axis < shape.size(); ++axis) {
      const bool is_cut_short = rows[axis] < std::min(slice.box[axis].size(), kSquareTileSide);
      if (slice.strides[axis] == 1 && is_cut_short) return fill(kSquareTileSide, axis);
    }
  }
  return rows;
}

/// The marks of the row of `box` that starts at `index`, among those of all of `tile`.
std::span<const bool> row_of(const Mask& marks, const StoredBox& tile, const Box& box, const Index& index) {
  return {marks.data() + offset_of(index, tile.box(), tile.strides()), static_cast<std::size_t>(row_length(box))};
}

bool any_marked(const Mask& marks, const StoredBox& tile, const Box& box) {
  bool found = false;
  for_each_row(box, [&](const Index& index) {
    found = found || std::ranges::any_of(row_of(marks, tile, box, index), std::identity());
  });
  return found;
}

/// The smallest box that holds both.
Box enclose(Box box, const Box& other) {
  for (std::size_t axis = 0; axis < box.size(); ++axis) {
    box[axis] = {std::min(box[axis].begin, other[axis].begin), std::max(box[axis].end, other[axis].end)};
  }
  return box;
}

Box box_of(const Index& index) {
  Box box;
  for (const std::int64_t at : index) box.push_back({at, at + 1});
  return box;
}

/// Starts the record of a tensor's mismatch with the first marked element.
Mismatch first_mismatch(const Tiles& tiles, const Mask& marks) {
  const std::int64_t offset = std::find(marks.begin(), marks.end(), true) - marks.begin();
  Mismatch mismatch;
  mismatch.bounds = flat_range(tiles[0]->box(), {offset, offset + 1}).front();
  for (const Interval& axis : mismatch.bounds) mismatch.example.push_back(axis.begin);
  for (const int side : {0, 1}) {
    const StoredBox& tile = *tiles[side];
    const auto origin = std::ranges::find_if(
        tile.origins(), [&](const StoredBox::Origin& candidate) { return contains(candidate.box, mismatch.bounds); });
    mismatch.sides[side] = {.rank = origin->stored->rank, .file = origin->stored->place->file->path()};
    decode(tile.dtype(), &tile.bytes()[offset * size_of(tile.dtype())], {&mismatch.sides[side].value, 1});
  }
  return mismatch;
}

void add_ranks(const StoredBox& tile, const Mask& marks, std::set<int>& ranks) {
  for (const auto& [stored, box, region] : tile.origins()) {
    if (!ranks.contains(stored->rank) && any_marked(marks, tile, box)) ranks.insert(stored->rank);
  }
}

void add_elements(const StoredBox& tile, const Mask& marks, Mismatch& mismatch) {
  mismatch.elements += marks.count();
  if (tile.box().empty()) return;
  for_each_row(tile.box(), [&](const Index& index) {
    const std::span<const bool> row = row_of(marks, tile, tile.box(), index);
    const auto first = std::ranges::find(row, true);
    if (first == row.end()) return;
    Box marked = box_of(index);
    marked.back() = {index.back() + (first - row.begin()),
                     index.back() + (row.rend() - std::find(row.rbegin(), row.rend(), true))};
    mismatch.bounds = enclose(std::move(marked), mismatch.bounds);
  });
}

class Comparison {
 public:
  explicit Comparison(const Tolerance& tolerance) : tolerance_(tolerance) {}

  void run(const Both<StoredTensor>& tensors, TensorVerdict& verdict) && {
    const Interleave interleave = tensors[0].interleave;
    const Shape shape = split_shape(tensors[0].shape, interleave);
    const std::int64_t elements = element_count(shape);
    if (elements == 0) return;
    const Both<DType> types{tensors[0].dtype, tensors[1].dtype};
    for (const int side : {0, 1}) {
      is_cast_[side] =
          types[0] != types[1] && is_castable(types[0]) && is_castable(types[1]) && types[side] != DType::f32;
    }

    const Shape sizes = tile_sizes(shape, tensors);
    Box grid;
    for (std::size_t axis = 0; axis < shape.size(); ++axis) grid.push_back({0, ceil_div(shape[axis], sizes[axis])});
    // With one more axis, each tile is a row of the grid.
    grid.push_back({0, 1});
    for_each_row(grid, [&](const Index& tile) {
      Box box;
      for (std::size_t axis = 0; axis < shape.size(); ++axis) {
        box.push_back({tile[axis] * sizes[axis], std::min(shape[axis], (tile[axis] + 1) * sizes[axis])});
      }
      compare_box(tensors, box);
    });

    if (!unequal_) return;
    verdict.status = mismatch_ ? TensorVerdict::Status::different : TensorVerdict::Status::close;
    verdict.errors = {max_absolute_, max_relative_, std::sqrt(squares_ / static_cast<double>(elements))};
    verdict.rounded = is_cast_[0] || is_cast_[1];
    if (mismatch_) {
      mismatch_->bounds = bounds_of(mismatch_->bounds, interleave);
      const Box example = bounds_of(box_of(std::exchange(mismatch_->example, {})), interleave);
      for (const Interval& axis : example) mismatch_->example.push_back(axis.begin);
    }
    verdict.mismatch = std::move(mismatch_);
  }

 private:
  void compare_box(const Both<StoredTensor>& tensors, const Box& box) {
    for (const int side : {0, 1}) firsts_[side].read(tensors[side], box);
    const Tiles firsts{&firsts_[0], &firsts_[1]};
    measured_ = false;
    const bool firsts_differ = measure(firsts, first_marks_);

    for (const int side : {0, 1}) {
      Tiles tiles = firsts;
      tiles[side] = &replica_;
      for (std::size_t replica = 1; replica_.read_replica(tensors[side], firsts_[side], replica); ++replica) {
        if (!replica_.has_bytes_of(firsts_[side])) {
          measure(tiles, replica_marks_);
        } else if (firsts_differ) {
          add_ranks(replica_, first_marks_, mismatch_->sides[side].ranks);
        }
      }
    }

    if (!measured_) return;
    unequal_ = true;
    max_absolute_ = std::max(max_absolute_, worst_.maxCoeff());
    squares_ += worst_.square().sum();
    if (mismatch_) add_elements(firsts_[0], all_marks_, *mismatch_);
  }

  /// Takes in one pair of tiles. If some elements are beyond the tolerance, marks them and returns true.
  bool measure(const Tiles& tiles, Mask& marks) {
    if (tiles[0]->has_bytes_of(*tiles[1]) || !find_errors(tiles, marks)) return false;
    if (std::exchange(measured_, true)) {
      worst_ = worst_.max(errors_);
      all_marks_ = all_marks_ || marks;
    } else {
      worst_.swap(errors_);
      all_marks_ = marks;
    }
    if (!marks.any()) return false;
    if (!mismatch_) mismatch_ = first_mismatch(tiles, marks);
    for (const int side : {0, 1}) add_ranks(*tiles[side], marks, mismatch_->sides[side].ranks);
    return true;
  }

  /// Fills `errors_` and `marks`. Returns false if all values are equal.
  bool find_errors(const Tiles& tiles, Mask& marks) {
    const std::size_t count = element_count(tiles[0]->box());
    for (const int side : {0, 1}) {
      values_[side].resize(static_cast<Eigen::Index>(count));
      decode(tiles[side]->dtype(), tiles[side]->bytes().data(), {values_[side].data(), count});
    }
    const Eigen::ArrayXd& a = values_[0];
    const Eigen::ArrayXd& b = values_[1];
    const bool compare_bytes = tiles[0]->dtype() == tiles[1]->dtype() && is_wider_than_double(tiles[0]->dtype());
    if (!compare_bytes && (a == b || (a.isNaN() && b.isNaN())).all()) return false;

    errors_ = (a - b).abs();
    const auto sizes = a.abs().max(b.abs());
    marks = errors_ > tolerance_.absolute + tolerance_.relative * sizes;
    if (std::isfinite(errors_.sum())) {
      // A zero beside a zero has no error, and must not be divided by.
      const double relative = (errors_ / sizes.max(std::numeric_limits<double>::min())).maxCoeff();
      max_relative_ = std::max(max_relative_, relative);
    } else {
      marks = errors_.isFinite().select(marks, a != b && !(a.isNaN() && b.isNaN()));
      errors_ = errors_.isFinite().select(errors_, 0);
      max_relative_ = std::max(max_relative_, (errors_ > 0).select(errors_ / sizes, 0).maxCoeff());
    }
    if (compare_bytes) mark_unequal_bytes(tiles, marks);

    for (const int side : {0, 1}) {
      is_cast_[side] = is_cast_[side] && is_cast_of({values_[1 - side].data(), count}, {values_[side].data(), count},
                                                    tiles[side]->dtype());
    }
    return true;
  }

  /// Catches the differences that vanish in a double.
  void mark_unequal_bytes(const Tiles& tiles, Mask& marks) const {
    const std::int64_t size = size_of(tiles[0]->dtype());
    for (Eigen::Index at = 0; at < marks.size(); ++at) {
      if (errors_[at] == 0)
        marks[at] = std::memcmp(&tiles[0]->bytes()[at * size], &tiles[1]->bytes()[at * size], size) != 0;
    }
  }

  Tolerance tolerance_;

  // What is known of the tensor so far.
  bool unequal_ = false;
  Both<bool> is_cast_ = {};  ///< Whether that side may still be a cast of the other.
  double max_absolute_ = 0;
  double max_relative_ = 0;
  double squares_ = 0;
  std::optional<Mismatch> mismatch_;

  Both<StoredBox> firsts_;
  StoredBox replica_;
  Both<Eigen::ArrayXd> values_;
  Eigen::ArrayXd errors_;
  Mask first_marks_;
  Mask replica_marks_;

  // Over all the replicas of one box; valid once it has been `measured_`.
  bool measured_ = false;
  Eigen::ArrayXd worst_;
  Mask all_marks_;
};

}  // namespace

void compare_tensors(const Both<StoredTensor>& tensors, const Tolerance& tolerance, TensorVerdict& verdict) {
  const Interleave shared = common_interleave(verdict.name, tensors[0].interleave, tensors[1].interleave);
  if (shared == Interleave()) return Comparison(tolerance).run(tensors, verdict);
  Comparison(tolerance).run({with_interleave(tensors[0], shared), with_interleave(tensors[1], shared)}, verdict);
}

}  // namespace reshard
