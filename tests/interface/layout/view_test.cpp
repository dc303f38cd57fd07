#include "interface/layout/view.h"

#include <functional>
#include <numeric>

#include "interface/layout/geometry.h"
#include "support/catch.h"
#include "support/random.h"
#include "support/shards.h"

namespace reshard::test {
namespace {

/// One element of a hub tensor. Padding has no name.
struct Cell {
  std::string tensor = {};
  std::int64_t number = 0;
  float addend = 0;

  bool operator==(const Cell&) const = default;
};

/// The reference for a View: every element, spelled out.
struct Dense {
  Dense(Shape sizes, const std::function<Cell(Shape)>& cell_at) : shape(std::move(sizes)) {
    for (std::int64_t number = 0; number < element_count(shape); ++number) cells.push_back(cell_at(index_of(number)));
  }

  [[nodiscard]] Shape index_of(std::int64_t number) const {
    Shape index(shape.size());
    for (std::size_t axis = shape.size(); axis-- > 0; number /= shape[axis]) index[axis] = number % shape[axis];
    return index;
  }

  [[nodiscard]] std::int64_t number_of(const Shape& index) const {
    std::int64_t number = 0;
    for (std::size_t axis = 0; axis < shape.size(); ++axis) number = number * shape[axis] + index[axis];
    return number;
  }

  [[nodiscard]] const Cell& at(const Shape& index) const { return cells.at(number_of(index)); }

  Shape shape;
  std::vector<Cell> cells;
};

struct Modeled {
  View view;
  Dense dense;
};

/// Which of several arrays an index along an axis comes from, and the index there.
using Picks = std::vector<std::pair<std::size_t, std::int64_t>>;

Dense gather(const std::vector<Dense>& from, std::size_t axis, const Picks& picks) {
  Shape shape = from.front().shape;
  shape[axis] = std::ssize(picks);
  return {shape, [&](Shape index) {
            const auto [which, place] = picks[index[axis]];
            index[axis] = place;
            return from[which].at(index);
          }};
}

Dense with_shape(Dense dense, Shape shape) {
  dense.shape = std::move(shape);
  return dense;
}

class RandomViews {
 public:
  explicit RandomViews(Random& random) : random_(random) {}

  Modeled draw() {
    Shape shape(random_.between(0, 3));
    for (std::int64_t& size : shape) size = random_.one_in(40) ? 0 : random_.pick({1, 2, 3, 4, 6, 8, 12});
    Modeled made = fresh(shape);
    for (int steps = random_.between(1, 7); steps > 0 && made.dense.cells.size() < 1500; --steps) made = change(made);
    return made;
  }

 private:
  Modeled fresh(const Shape& shape) {
    const Tensor tensor{"t" + std::to_string(tensors_++), shape};
    std::int64_t number = 0;
    return {View(tensor), Dense(shape, [&](const Shape&) { return Cell{tensor.name, number++}; })};
  }

  /// Something to join to `made`, with `shape`.
  Modeled partner(const Modeled& made, const Shape& shape) {
    if (random_.one_in(4)) return {View::padding(shape), Dense(shape, [](const Shape&) { return Cell(); })};
    if (shape != made.dense.shape || random_.one_in(3)) return fresh(shape);
    if (random_.one_in(2)) return made;
    const std::string suffix = "." + std::to_string(tensors_++);
    std::vector<std::string> names;
    for (const Tensor& tensor : made.view.tensors()) names.push_back(tensor.name + suffix);
    Modeled other{made.view.renamed(names), made.dense};
    for (Cell& cell : other.dense.cells) cell.tensor += cell.tensor.empty() ? "" : suffix;
    return other;
  }

  std::int64_t divisor_of(std::int64_t size) {
    const int wanted = random_.between(1, 4);
    return size % wanted == 0 ? wanted : 1;
  }

  /// Two multiples of `unit` that add up to `size`.
  Shape two_sizes(std::int64_t size, std::int64_t unit) {
    const std::int64_t first = random_.between(0, size / unit) * unit;
    return {first, size - first};
  }

  Modeled change(const Modeled& made) {
    const auto& [view, dense] = made;
    Shape shape = dense.shape;
    const int kind = random_.between(0, shape.empty() ? 2 : 11);
    if (kind == 0) {
      Modeled added{view.with_addend(1), dense};
      for (Cell& cell : added.dense.cells) cell.addend += cell.tensor.empty() ? 0.F : 1.F;
      return added;
    }
    if (kind > 2) return change_along(made, random_.between(0, std::ssize(shape) - 1), kind);
    const int axis = random_.between(0, std::ssize(shape));
    if (kind == 1) std::erase(shape, 1);
    shape.insert(shape.begin() + std::min<std::ptrdiff_t>(axis, std::ssize(shape)), 1);
    if (kind == 1) return {view.reshape(shape), with_shape(dense, shape)};
    const Modeled other = partner(made, dense.shape);
    return {View::stack({view, other.view}, axis),
            gather({with_shape(dense, shape), with_shape(other.dense, shape)}, axis, {{0, 0}, {1, 0}})};
  }

  Modeled change_along(const Modeled& made, int axis, int kind) {
    const auto& [view, dense] = made;
    Shape shape = dense.shape;
    const std::int64_t size = shape[axis];
    const std::int64_t parts = divisor_of(size);
    const int part = random_.between(0, parts - 1);
    const Shape sizes = two_sizes(size, parts);
    Picks picks;
    const auto pick = [&](std::size_t which, std::int64_t first, std::int64_t count) {
      for (std::int64_t index = first; index < first + count; ++index) picks.emplace_back(which, index);
    };
    switch (kind) {
      case 3: {
        if (random_.one_in(2)) shape[axis] = parts * random_.between(0, 3);
        const Modeled other = partner(made, shape);
        for (std::int64_t group = 0; group < parts; ++group) {
          pick(0, group * size / parts, size / parts);
          pick(1, group * shape[axis] / parts, shape[axis] / parts);
        }
        return {View::concat({view, other.view}, axis, parts), gather({dense, other.dense}, axis, picks)};
      }
      case 4: {
        const Modeled other = partner(made, shape);
        const int ways = random_.between(2, 3);
        for (std::int64_t index = 0; index < size * ways; ++index) pick(index % ways == 1, index / ways, 1);
        std::vector views(ways, view);
        views[1] = other.view;
        return {View::interleave(views, axis), gather({dense, other.dense}, axis, picks)};
      }
      case 5: {
        const int which = random_.between(0, 1);
        for (std::int64_t group = 0; group < parts; ++group) {
          pick(0, (group * size + which * sizes[0]) / parts, sizes[which] / parts);
        }
        return {view.split(axis, sizes, parts)[which], gather({dense}, axis, picks)};
      }
      case 6:
        for (std::int64_t index = part; index < size; index += parts) pick(0, index, 1);
        return {view.every(axis, parts, part), gather({dense}, axis, picks)};
      case 7:
        pick(0, part * sizes[0] / parts, sizes[0] / parts);
        pick(0, sizes[0] + part * sizes[1] / parts, sizes[1] / parts);
        return {view.shard(axis, parts, part, sizes), gather({dense}, axis, picks)};
      case 8: {
        const Interval kept{random_.between(0, size / 2), random_.between((size + 1) / 2, size)};
        pick(0, kept.begin, kept.size());
        return {view.narrow(axis, kept), gather({dense}, axis, picks)};
      }
      case 9: {
        if (size == 0) return made;
        const int index = random_.between(0, size - 1);
        shape.erase(shape.begin() + axis);
        return {view.select(axis, index), with_shape(gather({dense}, axis, {{0, index}}), shape)};
      }
      case 10: {
        shape[axis] += random_.between(0, 2);
        return {view.pad(axis, shape[axis]),
                Dense(shape, [&](const Shape& index) { return index[axis] < size ? made.dense.at(index) : Cell(); })};
      }
      default:
        std::swap(shape[axis], shape.back());
        return {view.transpose(axis, shape.size() - 1), Dense(shape, [&](Shape index) {
                  std::swap(index[axis], index.back());
                  return made.dense.at(index);
                })};
    }
  }

  Random& random_;
  int tensors_ = 0;
};

/// A buffer of `size` elements, as `pieces` describe it.
std::vector<Cell> cells_of(const std::vector<Piece>& pieces, std::int64_t size) {
  std::vector<Cell> cells(size);
  for (const Piece& piece : pieces) {
    for_each_element(piece, [&](std::int64_t number, std::int64_t place) {
      Cell& cell = cells.at(place);
      cell = {cell.tensor.empty() ? piece.tensor.name : "(twice)", number, piece.addend};
    });
  }
  return cells;
}

void check_whole(const Modeled& made) {
  const Buffer buffer = made.view.as_buffer("b", DType::f32);
  REQUIRE(buffer.shape == made.dense.shape);
  REQUIRE(cells_of(buffer.pieces, std::ssize(made.dense.cells)) == made.dense.cells);
  std::vector<int> uses;
  for (const Cell& cell : made.dense.cells) uses.push_back(cell.tensor.empty() ? 0 : 1);
  for (const Interval& range : buffer.padding) {
    for (std::int64_t place = range.begin; place < range.end; ++place) ++uses.at(place);
  }
  REQUIRE(uses == std::vector(uses.size(), 1));
}

/// Any box, held with its axes in any order, and with gaps.
void check_some_box(Random& random, const Modeled& made) {
  Box box;
  for (const std::int64_t size : made.dense.shape) {
    box.push_back({random.between(0, size / 2), random.between((size + 1) / 2, size)});
  }
  std::vector<std::size_t> axes(box.size());
  std::iota(axes.begin(), axes.end(), 0);
  random.shuffle(axes);
  Piece held{{"held", made.dense.shape}, box, random.between(0, 5), Strides(box.size())};
  std::int64_t span = 1;
  for (const std::size_t axis : axes) span = (held.strides[axis] = span + random.between(0, 1)) * box[axis].size();
  std::vector<Cell> expected(held.offset + span);
  for_each_element(held,
                   [&](std::int64_t number, std::int64_t place) { expected.at(place) = made.dense.cells[number]; });
  REQUIRE(cells_of(made.view.pieces_of(held), std::ssize(expected)) == expected);
}

TEST_CASE("random views have the elements that the same steps give an array", "[serial]") {
  constexpr int kViews = 2000;
  int refused = 0;
  for (int seed = 0; seed < kViews; ++seed) {
    INFO("seed " << seed);
    Random random(seed);
    const Modeled made = RandomViews(random).draw();
    try {
      check_whole(made);
      check_some_box(random, made);
    } catch (const InputError& error) {
      REQUIRE_THAT(error.what(), mentions("has steps along the axes") || mentions("cannot be interleaved"));
      ++refused;
    }
  }
  CHECK(refused < kViews / 100);
}

TEST_CASE("the even and odd columns of a stack are one piece each for any shard of an expert") {
  const Tensor stack{"gate_up_proj", {128, 2880, 5760}};
  const View expert = View(stack).select(0, 7).transpose(0, 1);
  const View fc1 = View::concat({expert.every(0, 2, 0), expert.every(0, 2, 1)}, 0);
  const Buffer shard = fc1.shard(0, 2, 1, {2880, 2880}).as_buffer("linear_fc1", DType::bf16);
  const Strides strides{std::int64_t{2880}, 1, 2880, 1};
  CHECK(shard.shape == Shape{2880, 2880});
  CHECK(shard.pieces ==
        std::vector<Piece>{{stack, {{7, 8}, {0, 2880}, {1440, 2880}, {0, 1}}, 0, strides, {2, 2}},
                           {stack, {{7, 8}, {0, 2880}, {1440, 2880}, {1, 2}}, 4147200, strides, {2, 2}}});
}

TEST_CASE("a view that does not fit is refused with the sizes") {
  const View a({"a", {4, 6}});
  const View b({"b", {3, 5}});
  CHECK(message_of([&] {
          return View::concat({a, b}, 0);
        }) == "a of shape [4, 6] and b of shape [3, 5] cannot be joined along axis 0");
  CHECK(message_of([&] { return View::concat({a}, 0, 3); }) == "a: a size of 4 cannot be cut into 3 equal parts");
  CHECK(message_of([&] { return View::concat({a, View({"a", {2, 6}})}, 0); }) == "a has two shapes, [4, 6] and [2, 6]");
  CHECK(message_of([&] { return View::stack({}); }) == "there is nothing to join");
  CHECK(message_of([&] {
          return a.split(1, {2, 3});
        }) == "the sizes [2, 3] do not add up to axis 1 of the shape [4, 6]");
  CHECK(message_of([&] { return a.shard(1, 2, 0, {3, 3}); }) == "a size of 3 cannot be cut into 2 equal parts");
  CHECK(message_of([&] { return a.shard(1, 2, 2); }) == "there is no part 2 of 2");
  CHECK(message_of([&] { return a.select(0, 4); }) == "4:5 is not within axis 0 of the shape [4, 6]");
  CHECK(message_of([&] { return a.transpose(0, 2); }) == "the shape [4, 6] has no axis 2");
  CHECK(message_of([&] { return a.pad(0, 3); }) == "axis 0 of the shape [4, 6] cannot be padded to 3");
  CHECK_THAT(message_of([&] { return a.reshape({6, 4}); }), mentions("only axes of size 1"));
  CHECK(message_of([&] { return a.pieces({{0, 5}, {0, 6}}); }) == "[0:5, 0:6] is not within the shape [4, 6]");
  CHECK_THAT(message_of([&] {
               return a.pieces(whole(a.shape()), 0, {kMaxElements, 1});
             }),
             mentions("not within its buffer"));
  const View huge({"huge", {std::int64_t{1} << 40}});
  CHECK_THAT(message_of([&] { return huge.split(0, huge.shape(), huge.shape()[0]); }), mentions("the limit is"));
}

}  // namespace
}  // namespace reshard::test
