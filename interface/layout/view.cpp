#include "interface/layout/view.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "interface/layout/geometry.h"
#include "interface/layout/view_parts.h"
#include "interface/support/fail.h"

namespace reshard {
namespace {

// Far above any model's. It keeps a wrong size in a config from exhausting memory.
constexpr std::int64_t kMaxViewParts = std::int64_t{1} << 18;

void check_axis(const Shape& shape, std::size_t axis) {
  if (axis >= shape.size()) fail("the shape {} has no axis {}", to_string(shape), axis);
}

/// The size of each of `parts` equal parts.
std::int64_t size_of_part(std::int64_t size, std::int64_t parts) {
  if (parts < 1 || size % parts != 0) fail("a size of {} cannot be cut into {} equal parts", size, parts);
  return size / parts;
}

void check_part_count(std::int64_t parts) {
  if (parts > kMaxViewParts) fail("it would have {} parts or more, and the limit is {}", parts, kMaxViewParts);
}

void check_sizes(const Shape& shape, std::size_t axis, const Shape& sizes) {
  check_axis(shape, axis);
  std::int64_t left = shape[axis];
  for (const std::int64_t size : sizes) left = size < 0 || size > left ? -1 : left - size;
  if (left != 0)
    fail("the sizes {} do not add up to axis {} of the shape {}", to_string(sizes), axis, to_string(shape));
}

Shape resized(Shape shape, std::size_t axis, std::int64_t size) {
  check_axis(shape, axis);
  shape[axis] = size;
  return shape;
}

/// Appends `parts` to `all`, with their index i along `axis` moved to `first + i * step`.
void place_parts(std::vector<ViewPart>& all, std::vector<ViewPart> parts, std::size_t axis, std::int64_t first,
                 std::int64_t step = 1) {
  for (ViewPart& part : parts) {
    const Indices own = part.in_view[axis];
    part.in_view[axis] = {first + own.first * step, own.count, own.count > 1 ? own.step * step : 1};
    all.push_back(std::move(part));
  }
  check_part_count(std::ssize(all));
}

/// The tensors of several views, each once.
class MergedTensors {
 public:
  explicit MergedTensors(const std::vector<View>& views) {
    if (views.empty()) fail("there is nothing to join");
    std::unordered_map<std::string_view, int> numbers;
    for (const View& view : views) {
      std::vector<int>& members = members_.emplace_back();
      for (const Tensor& tensor : view.tensors()) {
        const auto [number, is_new] = numbers.try_emplace(tensor.name, tensors_.size());
        if (is_new) tensors_.push_back(tensor);
        if (const Shape& shape = tensors_[number->second].shape; shape != tensor.shape) {
          fail("{} has two shapes, {} and {}", tensor.name, to_string(shape), to_string(tensor.shape));
        }
        members.push_back(number->second);
      }
    }
  }

  /// `parts` of the `view`-th view, with members that count among all the tensors.
  [[nodiscard]] std::vector<ViewPart> renumber(std::size_t view, std::vector<ViewPart> parts) const {
    for (ViewPart& part : parts) {
      if (part.member != ViewPart::kPadding) part.member = members_[view][part.member];
    }
    return parts;
  }

  [[nodiscard]] std::shared_ptr<const std::vector<Tensor>> release() && {
    return std::make_shared<const std::vector<Tensor>>(std::move(tensors_));
  }

 private:
  std::vector<Tensor> tensors_;
  std::vector<std::vector<int>> members_;
};

std::string_view first_name(const View& view) {
  return view.tensors().empty() ? std::string_view("padding") : view.tensors().front().name;
}

[[noreturn]] void fail_to_join(const View& one, const View& other, std::size_t axis) {
  fail("{} of shape {} and {} of shape {} cannot be joined along axis {}", first_name(one), to_string(one.shape()),
       first_name(other), to_string(other.shape()), axis);
}

/// Where `part` lies in a buffer, as if it were all of a tensor.
Slice place_in_buffer(const ViewPart& part, std::int64_t offset, const Strides& strides) {
  Slice slice{part.member, {}, offset};
  for (std::size_t axis = 0; const auto& [first, count, step] : part.in_view) {
    slice.box.push_back({0, count});
    slice.offset += first * strides[axis];
    slice.strides.push_back(step * strides[axis++]);
  }
  return slice;
}

Slice slice_of_part(const ViewPart& part, const Tensor& tensor, std::int64_t offset, const Strides& strides) {
  const Slice placed = place_in_buffer(part, offset, strides);
  std::vector<Indices> indices(part.in_tensor.size());
  Strides own(indices.size());
  // An axis with one index gets the stride that it would have if the piece were row-major.
  std::int64_t span = 1;
  for (std::size_t axis = indices.size(); axis-- > 0;) {
    indices[axis] = part.in_tensor[axis].indices;
    own[axis] = indices[axis].count > 1 ? placed.strides[part.in_tensor[axis].along] : span;
    span = own[axis] * indices[axis].count;
  }
  Slice slice =
      within(tensor.name, [&] { return slice_with_steps(tensor.shape, indices, placed.offset, std::move(own)); });
  slice.member = part.member;
  slice.addend = part.addend;
  return slice;
}

std::vector<ViewPart> parts_of_whole(const Shape& shape) {
  if (element_count(shape) == 0) return {};
  ViewPart part{0, {}};
  for (int axis = 0; const std::int64_t size : shape) {
    part.in_view.push_back({0, size});
    part.in_tensor.push_back({{0, size}, axis++});
  }
  return {std::move(part)};
}

}  // namespace

View::View(const Tensor& tensor)
    : tensors_(std::make_shared<const std::vector<Tensor>>(1, tensor)),
      parts_(std::make_shared<const ViewParts>(tensors_->front().shape, parts_of_whole(tensors_->front().shape))) {}

View::View(Tensors tensors, ViewParts parts)
    : tensors_(std::move(tensors)), parts_(std::make_shared<const ViewParts>(std::move(parts))) {}

View View::padding(const Shape& shape) {
  std::vector<ViewPart> parts = parts_of_whole(shape);
  for (ViewPart& part : parts) part = {ViewPart::kPadding, part.in_view};
  return {std::make_shared<const std::vector<Tensor>>(), {shape, std::move(parts)}};
}

const Shape& View::shape() const { return parts_->shape(); }

View View::concat(const std::vector<View>& views, std::size_t axis, std::int64_t groups) {
  MergedTensors tensors(views);
  const Shape across = resized(views.front().shape(), axis, 0);
  Shape sizes;
  for (const View& view : views) {
    if (resized(view.shape(), axis, 0) != across) fail_to_join(views.front(), view, axis);
    sizes.push_back(within(first_name(view), [&] { return size_of_part(view.shape()[axis], groups); }));
  }
  check_part_count(groups);
  std::vector<ViewPart> parts;
  std::int64_t end = 0;
  for (std::int64_t group = 0; group < groups; ++group) {
    for (std::size_t index = 0; index < views.size(); end += sizes[index++]) {
      if (end > kMaxElements) fail("{} would be too large", first_name(views.front()));
      const Interval indices{group * sizes[index], (group + 1) * sizes[index]};
      place_parts(parts, tensors.renumber(index, views[index].parts_->within(axis, indices)), axis, end);
    }
  }
  return {std::move(tensors).release(), {resized(across, axis, end), std::move(parts)}};
}

View View::stack(const std::vector<View>& views, std::size_t axis) {
  std::vector<View> slabs;
  for (const View& view : views) {
    Shape shape = view.shape();
    if (axis > shape.size() || shape != views.front().shape()) fail_to_join(views.front(), view, axis);
    shape.insert(shape.begin() + static_cast<std::ptrdiff_t>(axis), 1);
    slabs.push_back(view.reshape(shape));
  }
  return concat(slabs, axis);
}

View View::interleave(const std::vector<View>& views, std::size_t axis) {
  MergedTensors tensors(views);
  const Shape& shape = views.front().shape();
  check_axis(shape, axis);
  const std::int64_t size = element_count(Shape{shape[axis], std::ssize(views)});
  std::vector<ViewPart> parts;
  for (std::int64_t index = 0; const View& view : views) {
    if (view.shape() != shape) fail_to_join(views.front(), view, axis);
    place_parts(parts, tensors.renumber(index, view.parts_->all()), axis, index, std::ssize(views));
    ++index;
  }
  return {std::move(tensors).release(), {resized(shape, axis, size), std::move(parts)}};
}

std::vector<View> View::split(std::size_t axis, const Shape& sizes, std::int64_t groups) const {
  check_sizes(shape(), axis, sizes);
  const std::int64_t group_size = size_of_part(shape()[axis], groups);
  check_part_count(groups);
  std::vector<View> views;
  for (std::int64_t before = 0; const std::int64_t size : sizes) {
    const std::int64_t each = size_of_part(size, groups);
    std::vector<ViewPart> parts;
    for (std::int64_t group = 0; group < groups; ++group) {
      const std::int64_t first = group * group_size + before;
      place_parts(parts, parts_->within(axis, {first, first + each}), axis, group * each);
    }
    views.push_back({tensors_, {resized(shape(), axis, size), std::move(parts)}});
    before += each;
  }
  return views;
}

View View::select(std::size_t axis, std::int64_t index) const {
  const View slab = narrow(axis, {index, std::min(index, kMaxElements) + 1});
  Shape rest = shape();
  rest.erase(rest.begin() + static_cast<std::ptrdiff_t>(axis));
  return slab.reshape(rest);
}

View View::every(std::size_t axis, std::int64_t step, std::int64_t first) const {
  check_axis(shape(), axis);
  const std::int64_t count = size_of_part(shape()[axis], step);
  if (first < 0 || first >= step)
    fail("with a step of {}, the first index is from 0 to {}, not {}", step, step - 1, first);
  std::vector<ViewPart> parts;
  for (ViewPart part : parts_->all()) {
    if (part.crop(axis, {first, count, step})) parts.push_back(std::move(part));
  }
  return {tensors_, {resized(shape(), axis, count), std::move(parts)}};
}

View View::narrow(std::size_t axis, Interval indices) const {
  check_axis(shape(), axis);
  if (!contains({{0, shape()[axis]}}, {indices})) {
    fail("{}:{} is not within axis {} of the shape {}", indices.begin, indices.end, axis, to_string(shape()));
  }
  return {tensors_, {resized(shape(), axis, indices.size()), parts_->within(axis, indices)}};
}

View View::shard(std::size_t axis, std::int64_t parts, std::int64_t index, const Shape& segments) const {
  check_axis(shape(), axis);
  if (segments.empty()) return shard(axis, parts, index, {shape()[axis]});
  check_sizes(shape(), axis, segments);
  if (index < 0 || index >= parts) fail("there is no part {} of {}", index, parts);
  std::vector<ViewPart> held;
  std::int64_t before = 0;
  for (const std::int64_t segment : segments) {
    const std::int64_t size = size_of_part(segment, parts);
    const std::int64_t first = before + index * size;
    place_parts(held, parts_->within(axis, {first, first + size}), axis, before / parts);
    before += segment;
  }
  return {tensors_, {resized(shape(), axis, before / parts), std::move(held)}};
}

View View::transpose(std::size_t axis, std::size_t other) const {
  check_axis(shape(), std::max(axis, other));
  Shape swapped = shape();
  std::swap(swapped[axis], swapped[other]);
  const auto one = static_cast<int>(axis);
  const auto two = static_cast<int>(other);
  std::vector<ViewPart> parts = parts_->all();
  for (ViewPart& part : parts) {
    std::swap(part.in_view[axis], part.in_view[other]);
    for (auto& [indices, along] : part.in_tensor) along = along == one ? two : along == two ? one : along;
  }
  return {tensors_, {std::move(swapped), std::move(parts)}};
}

View View::reshape(const Shape& to) const {
  const auto without_ones = [](Shape sizes) {
    std::erase(sizes, 1);
    return sizes;
  };
  if (without_ones(shape()) != without_ones(to)) {
    fail("the shape {} cannot become {}: only axes of size 1 may be added or dropped", to_string(shape()),
         to_string(to));
  }
  std::vector<int> becomes;
  for (int next = 0; const std::int64_t size : shape()) {
    while (size != 1 && to[next] == 1) ++next;
    becomes.push_back(size == 1 ? ViewPart::kNoAxis : next++);
  }
  std::vector<ViewPart> parts = parts_->all();
  for (ViewPart& part : parts) {
    const std::vector<Indices> before = std::exchange(part.in_view, std::vector(to.size(), Indices{0, 1}));
    for (std::size_t axis = 0; axis < before.size(); ++axis) {
      if (becomes[axis] != ViewPart::kNoAxis) part.in_view[becomes[axis]] = before[axis];
    }
    for (auto& [indices, along] : part.in_tensor) along = along == ViewPart::kNoAxis ? along : becomes[along];
  }
  return {tensors_, {to, std::move(parts)}};
}

View View::pad(std::size_t axis, std::int64_t size) const {
  check_axis(shape(), axis);
  if (size < shape()[axis]) fail("axis {} of the shape {} cannot be padded to {}", axis, to_string(shape()), size);
  return concat({*this, padding(resized(shape(), axis, size - shape()[axis]))}, axis);
}

View View::with_addend(float addend) const {
  std::vector<ViewPart> parts = parts_->all();
  for (ViewPart& part : parts) part.addend += addend;
  return {tensors_, {shape(), std::move(parts)}};
}

View View::renamed(std::vector<std::string> names) const {
  if (names.size() != tensors().size()) fail("a view of {} tensors was given {} names", tensors().size(), names.size());
  std::vector<Tensor> others;
  others.reserve(names.size());
  for (std::string& name : names) others.push_back({std::move(name), tensors()[others.size()].shape});
  View view = *this;
  view.tensors_ = std::make_shared<const std::vector<Tensor>>(std::move(others));
  return view;
}

std::vector<Slice> View::slices(const Box& box, std::int64_t offset, const Strides& strides) const {
  if (!contains(whole(shape()), box)) fail("{} is not within the shape {}", to_string(box), to_string(shape()));
  if (element_count(box) == 0) return {};
  const Slice held{0, box, offset, strides.empty() ? row_major(shape_of(box)) : strides};
  check_within_buffer(held, kMaxElements);
  std::vector<Slice> found;
  for (const ViewPart& part : parts_->within(box)) {
    if (part.member != ViewPart::kPadding)
      found.push_back(slice_of_part(part, tensors()[part.member], offset, held.strides));
  }
  return found;
}

std::vector<Piece> View::pieces(const Box& box, std::int64_t offset, const Strides& strides) const {
  std::vector<Piece> found;
  for (Slice& slice : slices(box, offset, strides)) {
    const Tensor& tensor = tensors()[slice.member];
    found.push_back(to_piece(tensor, std::move(slice)));
  }
  return found;
}

std::vector<Piece> View::pieces_of(const Piece& held) const {
  if (held.tensor.shape != shape()) {
    fail("{} has the shape {}, and not {}", held.tensor.name, to_string(held.tensor.shape), to_string(shape()));
  }
  if (held.interleave != Interleave()) fail("{} is interleaved, so it cannot be rearranged again", held.tensor.name);
  std::vector<Piece> found = pieces(held.box, held.offset, held.strides);
  for (Piece& piece : found) piece.addend += held.addend;
  return found;
}

Shard View::as_shard() const {
  Shard shard{{}, shape(), slices(whole(shape()))};
  for (const ViewPart& part : parts_->all()) {
    if (part.member == ViewPart::kPadding) append_runs(place_in_buffer(part, 0, row_major(shape())), shard.padding);
  }
  return shard;
}

Buffer View::as_buffer(std::string name, DType dtype) const {
  Shard shard = as_shard();
  Buffer buffer{std::move(name), dtype, shape(), {}, std::move(shard.padding)};
  for (const Slice& slice : shard.slices) buffer.pieces.push_back(to_piece(tensors()[slice.member], slice));
  return buffer;
}

}  // namespace reshard
