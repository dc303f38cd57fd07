// The proof, and the choice among replicas.

#include "resharder/plan/planner.h"

#include <map>

#include "interface/layout/view.h"
#include "interface/support/fail.h"
#include "support/catch.h"
#include "support/layouts.h"
#include "support/random_layouts.h"

namespace reshard::test {
namespace {

constexpr const char* kProved = "(nothing was thrown)";

Tensor matrix() { return {"matrix", {4, 6}}; }

std::string refusal(const Ranks& source, const Ranks& target, const Subset& subset = {}) {
  const RankPlacement placement =
      RankPlacement::colocated(static_cast<int>(source.size()), static_cast<int>(target.size()), 1);
  return message_of([&] { return Planner(Layout(source), Layout(target), placement, subset); });
}

/// "0>1 2>0": from which source rank to which target rank, when every rank holds the whole matrix.
std::string senders(const RankPlacement& placement, std::optional<int> process = {}) {
  const auto replicated = [](const std::vector<int>& ranks) { return Layout(Ranks(ranks.size(), {all_of(matrix())})); };
  std::string text;
  const Planner planner(replicated(placement.source_process), replicated(placement.target_process), placement);
  for (const Flow& flow : planner.flows(process)) {
    text += fmt::format("{}{}>{}", text.empty() ? "" : " ", flow.source_rank, flow.target_rank);
  }
  return text;
}

TEST_CASE("missing and unused tensors are named") {
  std::vector<Buffer> five;
  for (const char* name : {"a", "b", "c", "d", "e"}) five.push_back(all_of({name, {2}}));
  CHECK(refusal({{five[0]}}, {five}) == "missing from the source: b, c, d and 1 more");
  CHECK(refusal({{five[0]}, {five[1]}}, {{five[0]}}) == "unused, as the target has no place for it: b");
  CHECK(refusal({{five[0]}}, {{five[1]}}) ==
        "missing from the source: b; unused, as the target has no place for it: a");
}

TEST_CASE("a part of a tensor that is missing or unused is named") {
  const Ranks gapped{{rows_of(matrix(), {0, 1})}, {rows_of(matrix(), {2, 4})}};
  CHECK(refusal(gapped, {{all_of(matrix())}}) == "part of matrix is missing: no source rank holds [1:2, 0:6]");
  CHECK(refusal({{all_of(matrix())}}, gapped) == "part of matrix would be unused: no target rank holds [1:2, 0:6]");
}

TEST_CASE("source boxes that overlap are doubly claimed, though the sizes add up") {
  const Ranks overlapping{{rows_of(matrix(), {0, 2})}, {rows_of(matrix(), {1, 3})}};
  CHECK(refusal(overlapping, {{all_of(matrix())}}) ==
        "matrix is doubly claimed: source rank 1 holds [1:3, 0:6], which overlaps rank 0's [0:2, 0:6]");
}

TEST_CASE("a misshapen tensor is refused, though it has as many elements") {
  CHECK(refusal({{all_of(matrix())}}, {{all_of({"matrix", {6, 4}})}}) ==
        "matrix has shape [4, 6] in the source, but [6, 4] in the target");
  CHECK(refusal({{all_of({"a", {1}})}}, {{all_of({"a", {}})}}) ==
        "a has shape [1] in the source, but [] in the target");
}

TEST_CASE("pieces and padding must tile a target's buffer") {
  const auto holding = [](std::int64_t size, const Strides& strides, const std::vector<Interval>& padding) {
    const Buffer flat{"flat", DType::f32, {size}, {{matrix(), whole(matrix().shape), 0, strides}}, padding};
    return refusal({{all_of(matrix())}}, {{}, {flat}});
  };
  CHECK(holding(27, {7, 1}, {{6, 7}, {13, 14}, {20, 21}}) == kProved);
  CHECK_THAT(holding(27, {7, 1}, {{6, 7}, {20, 21}}), mentions("13:14 of flat on target rank 1 would not be written"));
  CHECK_THAT(holding(30, {}, {}), mentions("elements 24:30 of flat on target rank 1 would not be written"));
  CHECK(holding(30, {}, {{23, 30}}) == "element 23 of flat on target rank 1 would be written twice");
  CHECK(holding(24, {5, 1}, {}) == "element 5 of flat on target rank 1 would be written twice");
  CHECK(holding(24, {0, 1}, {}) == "element 0 of flat on target rank 1 would be written twice");
}

TEST_CASE("interleaved pieces are proved against plain ones, and reported in the tensor's own indices") {
  const View all(matrix());
  const auto ways = [&](std::int64_t step, std::int64_t held) {
    Ranks ranks;
    for (std::int64_t way = 0; way < held; ++way) ranks.push_back({all.every(1, step, way).as_buffer("b", DType::f32)});
    return ranks;
  };
  const Ranks plain{{all_of(matrix())}};
  CHECK(refusal(ways(2, 2), plain) == kProved);
  CHECK(refusal(ways(2, 1), plain) == "part of matrix is missing: no source rank holds [0:4, 1:6:2]");
  CHECK(refusal(plain, ways(3, 2)) == "part of matrix would be unused: no target rank holds [0:4, 2:6:3]");
  CHECK_THAT(refusal({plain[0], ways(2, 1)[0]}, plain), mentions("matrix is doubly claimed"));
  CHECK_THAT(refusal(ways(2, 2), ways(3, 3)), mentions("matrix is interleaved both"));
}

TEST_CASE("only floating-point types are cast") {
  CHECK(refusal({{all_of(matrix(), DType::i32)}}, {{all_of(matrix())}}) ==
        "matrix is I32 in the source and F32 in the target; only F32, BF16 and F16 are cast");
  CHECK_THAT(refusal({{all_of(matrix())}, {all_of(matrix(), DType::f8_e4m3)}}, {{all_of(matrix())}}),
             mentions("matrix is F8_E4M3 in the source"));
}

TEST_CASE("a declared subset must be on both sides, and the rest need not") {
  const Tensor a{"a", {2}};
  const Tensor b{"b", {2}};
  const Ranks source{{all_of(a), all_of(b)}};
  const Ranks target{{all_of(a), all_of(matrix())}};
  CHECK(refusal(source, target, Names{"a"}) == kProved);
  CHECK(refusal(source, target, Names{"a", "typo"}) == "missing from the source: typo");
  CHECK(refusal(source, target, Names{"b"}) == "unused, as the target has no place for it: b");
  const Buffer fused{"fused", DType::f32, {4}, {{a, {{0, 2}}}, {b, {{0, 2}}, 2}}, {}, Delivery::tensors};
  CHECK(refusal(source, {{fused}}, Names{"a"}) ==
        "fused is delivered whole, but the update covers only some of its tensors");
}

TEST_CASE("the proof agrees with a count of elements when a random source piece is lost or moved") {
  int refused = 0;
  for (int seed = 0; seed < 400; ++seed) {
    CAPTURE(seed);
    Random random(seed);
    Pairing pairing = random_pairing(random, 1);
    Ranks& source = pairing.source.ranks;
    std::vector<Buffer>& buffers = source[random.between(0, std::ssize(source) - 1)];
    if (buffers.empty() || pairing.only) continue;
    Piece& piece = buffers.back().pieces.back();
    if (piece.box.empty()) continue;
    Interval& rows = piece.box.front();
    rows = random.one_in(2) ? Interval{0, rows.size()} : Interval{};

    std::map<Box, int> replicas;
    std::map<std::int64_t, int> claims;
    for (const std::vector<Buffer>& rank : source) {
      for (const Buffer& buffer : rank) {
        for (const Piece& other : buffer.pieces) {
          if (other.tensor != piece.tensor || replicas[other.box]++ > 0) continue;
          for_each_element(other, [&](std::int64_t number, std::int64_t) { ++claims[number]; });
        }
      }
    }
    bool once = true;
    for_each_element({piece.tensor, whole(piece.tensor.shape)},
                     [&](std::int64_t number, std::int64_t) { once = once && claims[number] == 1; });
    const std::string verdict = refusal(source, pairing.target.ranks);
    CHECK_THAT(verdict, mentions(once ? kProved : piece.tensor.name + " is "));
    refused += once ? 0 : 1;
  }
  CHECK(refused > 30);
}

TEST_CASE("a replica in the reader's process is preferred, then one on its host") {
  CHECK(senders({{0, 1, 2}, {2, 0, 1}, {0, 0, 0}}) == "0>1 1>2 2>0");
  CHECK(senders({{0, 1, 2}, {3, 4, 5}, {0, 1, 2, 2, 0, 1}}) == "0>1 1>2 2>0");
  CHECK(senders({{0, 1, 2}, {2, 0, 1}, {0, 0, 0}}, 1) == "1>2");
}

TEST_CASE("replicas that are equally near share the work") {
  const std::string config = config_of("llama");
  const Planner planner(layout_of("fsdp2:replicate=4", config), layout_of("vllm:tp=4", config),
                        RankPlacement::separate(4, 4, 4, 4));
  std::array<std::int64_t, 4> sent{};
  for (const Flow& flow : planner.flows()) sent.at(flow.source_rank) += flow.bytes;
  CHECK(std::ranges::max(sent) < 2 * std::ranges::min(sent));
}

TEST_CASE("each rank of a random target is sent exactly its own bytes") {
  for (int seed = 0; seed < 100; ++seed) {
    CAPTURE(seed);
    Random random(seed);
    const Pairing pairing = random_pairing(random, 3);
    if (pairing.only) continue;
    const Ranks& ranks = pairing.target.ranks;
    std::vector<std::int64_t> held(ranks.size());
    for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
      for (const Buffer& buffer : ranks[rank]) {
        held[rank] += buffer.bytes();
        for (const Interval& range : buffer.padding) held[rank] -= range.size() * size_of(buffer.dtype);
      }
    }
    const Planner planner(pairing.source.layout, pairing.target.layout,
                          {pairing.source.processes, pairing.target.processes, {0, 0, 1}});
    std::vector<std::int64_t> sent(ranks.size());
    for (const Flow& flow : planner.flows()) sent.at(flow.target_rank) += flow.bytes;
    CHECK(sent == held);
  }
}

}  // namespace
}  // namespace reshard::test
