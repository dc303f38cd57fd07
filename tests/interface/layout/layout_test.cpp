#include <limits>

#include "interface/layout/casts.h"
#include "interface/layout/tables.h"
#include "support/catch.h"
#include "support/layouts.h"
#include "support/random_layouts.h"
#include "support/scratch.h"

namespace reshard::test {
namespace {

/// As a layout gives them back.
std::vector<Buffer> normalized(std::vector<Buffer> buffers) {
  for (Buffer& buffer : buffers) {
    std::erase_if(buffer.pieces, [](const Piece& piece) { return std::ranges::count(shape_of(piece.box), 0) > 0; });
    for (Piece& piece : buffer.pieces) {
      if (!piece.strides.empty()) continue;
      piece.strides.assign(piece.box.size(), 1);
      for (std::size_t axis = piece.box.size(); axis-- > 1;) {
        piece.strides[axis - 1] = piece.strides[axis] * piece.box[axis].size();
      }
    }
  }
  return buffers;
}

std::string stored_layout() { return read_bytes(data("layouts/version-1.json")); }

TEST_CASE("element types have a size, and names that are read back") {
  for (int number = 0; number <= static_cast<int>(DType::c64); ++number) {
    const auto dtype = static_cast<DType>(number);
    INFO(to_string(dtype));
    CHECK(parse_dtype(to_string(dtype)) == dtype);
    CHECK(parse_dtype(torch_name(dtype)) == dtype);
    const std::string name(to_string(dtype));
    CHECK(size_of(dtype) * 8 == (name == "BOOL" ? 8 : std::stoi(name.substr(name.find_first_of("1368")))));
  }
  CHECK(parse_dtype("fp16") == DType::f16);
  CHECK(message_of([] { return parse_dtype(""); }) == "'' is not an element type that reshard knows");
}

TEST_CASE("random layouts give their buffers back, also after a round trip through JSON") {
  for (int seed = 0; seed < 100; ++seed) {
    CAPTURE(seed);
    Random random(seed);
    const Pairing pairing = random_pairing(random, 1);
    for (const Side& side : {pairing.source, pairing.target}) {
      const Layout read = Layout::from_json(side.layout.to_json());
      CHECK(read == side.layout);
      const Ranks given = Side(side.layout).ranks;
      REQUIRE(Side(read).ranks == given);
      REQUIRE(given.size() == side.ranks.size());
      for (std::size_t rank = 0; rank < given.size(); ++rank) REQUIRE(given[rank] == normalized(side.ranks[rank]));
    }
  }
}

TEST_CASE("layouts that differ in any one thing are unequal") {
  const Buffer usual{"b", DType::f32, {20}, {{{"t", {4, 3}}, {{0, 2}, {0, 3}}}}};
  const auto equal_after = [&](void (*change)(Buffer&)) {
    Buffer changed = usual;
    change(changed);
    return Layout(Ranks{{changed}}) == Layout(Ranks{{usual}});
  };
  CHECK(equal_after([](Buffer& b) { b.pieces[0].strides = {3, 1}; }));
  CHECK_FALSE(equal_after([](Buffer& b) { b.pieces[0].strides = {1, 2}; }));
  CHECK_FALSE(equal_after([](Buffer& b) { b.pieces[0].offset = 1; }));
  CHECK_FALSE(equal_after([](Buffer& b) { b.pieces[0].box[0] = {2, 4}; }));
  CHECK_FALSE(equal_after([](Buffer& b) { b.pieces[0].tensor.name = "u"; }));
  CHECK_FALSE(equal_after([](Buffer& b) { b.pieces[0].tensor.shape[0] = 5; }));
  CHECK_FALSE(equal_after([](Buffer& b) { b.pieces[0].addend = 1; }));
  CHECK_FALSE(equal_after([](Buffer& b) { b.name = "c"; }));
  CHECK_FALSE(equal_after([](Buffer& b) { b.dtype = DType::i32; }));
  CHECK_FALSE(equal_after([](Buffer& b) { b.shape = {4, 5}; }));
  CHECK_FALSE(equal_after([](Buffer& b) { b.padding = {{6, 20}}; }));
  CHECK_FALSE(equal_after([](Buffer& b) { b.delivery = Delivery::tensors; }));
  CHECK_FALSE(equal_after([](Buffer& b) { b.with_previous = true; }));
  CHECK(Layout(Ranks{{usual}, {}}) != Layout(Ranks{{}, {usual}}));
  CHECK(Layout(Ranks{{usual}, {}}) != Layout(Ranks{{usual}}));
}

TEST_CASE("a piece must lie within its tensor and its buffer") {
  const Tensor matrix{"matrix", {2, 3}};
  const Box all = whole(matrix.shape);
  const auto refusal = [](const Piece& piece, const std::vector<Interval>& padding = {}) {
    return message_of([&] { return Layout(Ranks{{{"flat", DType::f32, {8}, {piece}, padding}}}); });
  };
  CHECK(refusal({matrix, all, 2}, {{0, 2}}) == "(nothing was thrown)");
  CHECK(refusal({matrix, {{1, 3}, {0, 3}}}) == "flat: the piece [1:3, 0:3] is not within its tensor of shape [2, 3]");
  CHECK_THAT(refusal({matrix, {{0, 2}}}), mentions("not within its tensor"));
  CHECK_THAT(refusal({matrix, {{2, 1}, {0, 3}}}), mentions("not within its tensor"));
  CHECK(refusal({matrix, all, 3}) ==
        "flat: the piece [0:2, 0:3] at offset 3 with strides [3, 1] is not within its buffer of 8 elements");
  constexpr std::int64_t kLargest = std::numeric_limits<std::int64_t>::max();
  for (const Piece& piece :
       {Piece{matrix, all, -1}, Piece{matrix, all, kLargest}, Piece{matrix, all, 0, {6, 1}},
        Piece{matrix, all, 3, {-3, 1}}, Piece{matrix, all, 0, {1, kLargest}}, Piece{matrix, all, 0, {1}}}) {
    CHECK_THAT(refusal(piece), mentions("not within its buffer"));
  }
  CHECK(refusal({matrix, all}, {{6, 9}}) == "flat: the padding 6:9 is not within its buffer of 8 elements");
}

TEST_CASE("a layout has ranks, and one shape for each tensor") {
  CHECK_THAT(message_of([] { return Layout(Ranks{}); }), mentions("ranks, not 0"));
  CHECK(message_of([] { return Layout(Ranks(2)).buffers(2); }) == "there is no rank 2 in a layout of 2");
  CHECK(message_of([] {
          return Layout(Ranks{{all_of({"a", {1}})}, {all_of({"a", {}})}});
        }) == "a has two shapes, [1] and []");
}

TEST_CASE("a sharding that repeats is held once") {
  const auto shardings = [](const std::string& layers) {
    const std::string config = config_of("mixtral", R"({"num_hidden_layers":)" + layers + "}");
    return tables_of(layout_of("megatron:tp=2,dp=2,ep=2", config)).shardings.size();
  };
  CHECK(shardings("40") == shardings("1"));
}

// Users have such files. If this fails, mend the reader and leave the file alone.
TEST_CASE("a stored layout of version 1 still opens") {
  const Tensor gate{"gate", {4, 3}};
  const Tensor up{"up", {2, 3}};
  const Buffer padded{"fused",
                      DType::bf16,
                      {4, 3},
                      {{gate, {{0, 2}, {0, 3}}, 0, {3, 1}}, {up, {{0, 1}, {0, 3}}, 6, {3, 1}}},
                      {{9, 12}}};
  const Buffer transposed{
      "fused", DType::bf16, {9}, {{gate, {{2, 4}, {0, 3}}, 0, {1, 2}}, {up, {{1, 2}, {0, 3}}, 6, {3, 1}}}};
  const Buffer step = all_of({"step", {}}, DType::i64, Delivery::tensors);
  Buffer scale = all_of({"scale", {}}, DType::f32, Delivery::tensors);
  scale.with_previous = true;
  CHECK(Side(Layout::from_json(stored_layout())).ranks ==
        Ranks{{padded, step, scale}, {transposed, step, scale}, {step, scale}});
}

TEST_CASE("a stored layout of version 2 still opens, and only what needs that version gets it") {
  const Tensor both{"gate_up", {2, 6}};
  const Buffer fc1{
      "fc1",
      DType::bf16,
      {6, 2},
      {{both, {{0, 2}, {0, 3}, {0, 1}}, 0, {1, 2, 1}, {1, 2}}, {both, {{0, 2}, {0, 3}, {1, 2}}, 6, {1, 2, 1}, {1, 2}}}};
  const Buffer norm{"out_norm", DType::bf16, {4}, {{{"norm", {4}}, {{0, 4}}, 0, {1}, {}, 1}}};
  CHECK(Side(Layout::from_json(read_bytes(data("layouts/version-2.json")))).ranks == Ranks{{fc1, norm}, {norm}});
  CHECK_THAT(Layout(Ranks{{fc1}}).to_json(), mentions(R"("version":2)"));
  CHECK_THAT(Layout(Ranks{{norm}}).to_json(), mentions(R"("version":2)"));
  CHECK_THAT(Layout::from_json(stored_layout()).to_json(), mentions(R"("version":1)"));
}

TEST_CASE("an interleave must fit its tensor, and an addend its type") {
  const Tensor vector{"v", {6}};
  const auto refusal = [](const std::vector<Piece>& pieces, DType dtype = DType::f32) {
    return message_of([&] { return Layout(Ranks{{{"flat", dtype, {8}, pieces}}}); });
  };
  const Piece odd{vector, {{0, 3}, {1, 2}}, 0, {}, {0, 2}};
  CHECK(refusal({odd}) == "(nothing was thrown)");
  CHECK_THAT(refusal({{vector, odd.box}}), mentions("not within its tensor of shape [6]"));
  CHECK(refusal({{vector, odd.box, 0, {}, {0, 4}}}) ==
        "flat: axis 0 of a tensor of shape [6] cannot be interleaved 4 ways");
  CHECK_THAT(refusal({{vector, odd.box, 0, {}, {1, 2}}}), mentions("axis 1 of a tensor of shape [6] cannot"));
  CHECK_THAT(refusal({odd, {vector, {{0, 2}, {0, 1}}, 3, {}, {0, 3}}}),
             mentions("v is interleaved both 2 ways along axis 0 and 3 ways"));
  CHECK(refusal({{vector, {{0, 6}}, 0, {}, {}, 1}}, DType::i32) ==
        "v has an addend, so it must be F32, BF16 or F16, not I32");
}

TEST_CASE("a damaged layout file is refused with the cause") {
  const auto refusal = [](const std::string& from, const std::string& to) {
    std::string text = stored_layout();
    text.replace(text.find(from), from.size(), to);
    return message_of([&] { return Layout::from_json(text); });
  };
  CHECK_THAT(refusal("reshard-layout", "other"), mentions("this is not a reshard layout"));
  CHECK(refusal(R"("version":1)", R"("version":3)") ==
        "the layout has format version 3, and this release reads versions 1 to 2");
  CHECK(refusal(R"("ranks":3)", R"("ranks":2)") == "cut 1: there is no rank 2 among 2");
  CHECK(refusal(R"("ranks":[1])", R"("ranks":[0])") == "cut 0: rank 0 holds it twice");
  CHECK(refusal("[0,1,2]", "[]") == "cut 1: no rank holds it");
  CHECK(refusal(R"("member":1)", R"("member":2)") == "cut 0: a piece is of tensor 2, and there are 2");
  CHECK(refusal(R"("offset":6)", R"("offset":6.5)") == "expected a whole number, not 6.5");
  CHECK_THAT(refusal(R"("offset":6)", R"("offset":10)"), mentions("not within its buffer of 12 elements"));
  CHECK(refusal(R"("cut":0)", R"("cut":2)") == "fused has 2 tensors, and there is no cut 2 for that many");
  CHECK(refusal(R"("cut":0)", R"("cut":-1)") == "-1 is out of range for an index");
  CHECK(refusal(R"(["step"])", R"(["gate"])") == "gate has two shapes, [4, 3] and []");
  CHECK_THAT(refusal("BF16", "BF17"), mentions("'BF17'"));
  CHECK_THAT(refusal(R"("buffers")", R"("other")"), mentions("'buffers' not found"));
  CHECK_THAT(refusal("[[9,12]]", std::string(100'000, '[')), mentions("nested more than 64 levels"));

  const std::string text = stored_layout();
  for (std::size_t length = 0; length < text.rfind('}'); length += 7) {
    CHECK_THROWS_AS(Layout::from_json(text.substr(0, length)), InputError);
  }
}

}  // namespace
}  // namespace reshard::test
