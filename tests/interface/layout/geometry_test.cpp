#include "interface/layout/geometry.h"

#include <algorithm>
#include <numeric>

#include "support/catch.h"
#include "support/random.h"
#include "support/shards.h"

namespace reshard::test {
namespace {

using Numbers = std::vector<std::int64_t>;

/// The row-major numbers of the elements of `boxes`, box after box.
Numbers numbers_in(const Shape& shape, const std::vector<Box>& boxes) {
  Numbers numbers;
  for (const Box& box : boxes) {
    for_each_element({{"", shape}, box}, [&](std::int64_t number, std::int64_t) { numbers.push_back(number); });
  }
  return numbers;
}

Interval random_interval(Random& random, std::int64_t size) {
  const int begin = random.between(0, size / 2);
  return {begin, random.between(begin, size)};
}

Box random_box(Random& random, const Shape& shape) {
  Box box;
  for (const std::int64_t size : shape) box.push_back(random_interval(random, size));
  return box;
}

TEST_CASE("a scalar has one element, and an empty axis leaves none") {
  CHECK(whole({}).empty());
  CHECK(element_count(Shape{}) == 1);
  CHECK(element_count(Box{}) == 1);
  CHECK(element_count(Shape{3, 0, 5}) == 0);
  CHECK(shape_of({{1, 3}, {4, 4}}) == Shape{2, 0});
}

TEST_CASE("shapes that could overflow are refused") {
  const auto refusal = [](const Shape& shape) { return message_of([&] { return element_count(shape); }); };
  constexpr std::int64_t kHuge = std::int64_t{1} << 32;
  CHECK(element_count(Shape{kMaxElements / 4, 4}) == kMaxElements);
  CHECK(refusal({2, -1}) == "the shape [2, -1] is negative or too large");
  CHECK_THAT(refusal({kHuge, kHuge}), mentions("too large"));
  CHECK_THAT(refusal({0, kHuge, kHuge}), mentions("too large"));
  CHECK(refusal(Shape(17, 1)) == "a shape has 17 axes, and the limit is 16");
}

TEST_CASE("chunks are those of torch.chunk") {
  const auto chunks = [](Interval range, int parts) {
    Box all;
    for (int index = 0; index < parts; ++index) all.push_back(chunk(range, parts, index));
    return to_string(all);
  };
  CHECK(chunks({0, 7}, 3) == "[0:3, 3:6, 6:7]");
  CHECK(chunks({10, 19}, 4) == "[10:13, 13:16, 16:19, 19:19]");
  CHECK(chunks({0, 1}, 3) == "[0:1, 1:1, 1:1]");
  CHECK(chunks({5, 5}, 2) == "[5:5, 5:5]");
}

TEST_CASE("a box contains only well-formed boxes with as many axes") {
  const Box outer{{2, 6}};
  CHECK(contains(outer, outer));
  CHECK(contains(outer, {{6, 6}}));
  for (const Box& box : {Box{{1, 6}}, Box{{2, 7}}, Box{{4, 3}}, Box{}, Box{{2, 6}, {0, 1}}}) {
    INFO(to_string(box));
    CHECK_FALSE(contains(outer, box));
  }
}

TEST_CASE("a flat range of a matrix is a row's tail, whole rows and a row's head") {
  CHECK(flat_range(whole({5, 4}), {3, 14}) == std::vector<Box>{{{0, 1}, {3, 4}}, {{1, 3}, {0, 4}}, {{3, 4}, {0, 2}}});
  CHECK(flat_range(whole({5, 4}), {5, 7}) == std::vector<Box>{{{1, 2}, {1, 3}}});
}

TEST_CASE("strides and offsets count elements") {
  CHECK(row_major({2, 3, 4}) == Strides{12, 4, 1});
  CHECK(offset_within({{2, 8}, {1, 5}}, {1, 6}, {{4, 5}, {3, 5}}) == 14);
}

TEST_CASE("operations on random boxes agree with lists of their elements") {
  for (int seed = 0; seed < 500; ++seed) {
    Random random(seed);
    const Shape shape(random.between(0, 4), 5);
    const Box a = random_box(random, shape);
    const Box b = random_box(random, shape);
    CAPTURE(seed, to_string(a), to_string(b));
    const Numbers in_a = numbers_in(shape, {a});
    const Numbers in_b = numbers_in(shape, {b});
    Numbers shared;
    Numbers rest;
    for (const std::int64_t number : in_a) (std::ranges::binary_search(in_b, number) ? shared : rest).push_back(number);

    const std::optional<Box> overlap = intersect(a, b);
    REQUIRE(overlap.has_value() == !shared.empty());
    if (overlap) REQUIRE(numbers_in(shape, {*overlap}) == shared);

    std::vector<Box> left{a};
    REQUIRE(subtract(left, b) == std::ssize(shared));
    Numbers in_left = numbers_in(shape, left);
    std::ranges::sort(in_left);
    REQUIRE(in_left == rest);

    const Interval range = random_interval(random, std::ssize(in_a));
    REQUIRE(numbers_in(shape, flat_range(a, range)) == Numbers(in_a.begin() + range.begin, in_a.begin() + range.end));
  }
}

}  // namespace
}  // namespace reshard::test
