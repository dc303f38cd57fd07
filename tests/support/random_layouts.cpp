#include "support/random_layouts.h"

#include <algorithm>
#include <iterator>
#include <numeric>
#include <utility>

namespace reshard::test {
namespace {

struct Weight {
  Tensor tensor;
  std::optional<DType> fixed_type;  // Without one, each buffer picks among those that are cast.
  std::int64_t grain = 1;           // It is cut only at multiples of this.
  Interleave interleave = {};       // That either side may have.
  float addend = 0;
};

struct WeightBox {
  const Weight* weight;
  Box box;
  Interleave interleave = {};
};

enum class Use { source, target, target_of_subset };

std::vector<Weight> random_weights(Random& random) {
  std::vector<Weight> weights(random.between(1, 7));
  for (std::size_t index = 0; index < weights.size(); ++index) {
    Shape shape(random.between(0, 4));
    for (std::int64_t& size : shape) size = random.one_in(20) ? 0 : random.between(1, shape.size() > 2 ? 6 : 40);
    if (random.one_in(100)) shape = {random.between(200, 400), random.between(200, 400)};
    // Tensors of one shape may come to be held alike, and then share their routes.
    if (index > 0 && random.one_in(4)) shape = weights[index - 1].tensor.shape;
    weights[index].tensor = {"t" + std::to_string(index), shape};
    if (random.one_in(4)) weights[index].fixed_type = random.pick({DType::u8, DType::i16, DType::i32, DType::f64});
    if (shape.empty() || !random.one_in(2)) continue;
    const Interleave interleave{random.between(0, std::ssize(shape) - 1), random.between(2, 3)};
    if (shape[interleave.axis] % interleave.ways == 0) weights[index].interleave = interleave;
  }
  return weights;
}

void tile(Random& random, const Box& box, std::int64_t grain, int depth, std::vector<Box>& tiles) {
  const std::size_t axis = box.empty() ? 0 : random.between(0, std::ssize(box) - 1);
  if (box.empty() || depth == 0 || box[axis].size() <= grain) return tiles.push_back(box);
  Box first = box;
  Box second = box;
  first[axis].end = second[axis].begin =
      grain * random.between(box[axis].begin / grain + 1, (box[axis].end - 1) / grain);
  tile(random, first, grain, random.between(0, depth - 1), tiles);
  tile(random, second, grain, depth - 1, tiles);
}

/// Boxes that tile a weight. Of those that are interleaved, some that could be plain are made so.
std::vector<WeightBox> random_tiles(Random& random, const Weight& weight) {
  const bool is_interleaved = weight.interleave.ways > 1 && !random.one_in(3);
  const auto [axis, ways] = weight.interleave;
  Box all = whole(weight.tensor.shape);
  if (is_interleaved) all.insert(all.begin() + axis, {0, std::exchange(all[axis].end, ways) / ways});
  std::vector<Box> boxes;
  tile(random, all, weight.grain, random.between(0, 3), boxes);
  std::vector<WeightBox> tiles;
  for (Box& box : boxes) {
    const bool becomes_plain = is_interleaved && box[axis + 1].size() == ways && random.one_in(2);
    if (becomes_plain) {
      box[axis + 1] = {box[axis].begin * ways, box[axis].end * ways};
      box.erase(box.begin() + axis);
    }
    tiles.push_back({&weight, box, is_interleaved && !becomes_plain ? weight.interleave : Interleave()});
  }
  return tiles;
}

/// Lays `held` after what the flat `buffer` has so far.
void append(Random& random, const WeightBox& held, Buffer& buffer) {
  std::int64_t& size = buffer.shape.front();
  if (random.one_in(5)) size += random.between(1, 9);
  Piece& piece =
      buffer.pieces.emplace_back(Piece{held.weight->tensor, held.box, size, {}, held.interleave, held.weight->addend});
  const bool plain = random.one_in(2);
  std::vector<std::size_t> axes(held.box.size());
  std::iota(axes.rbegin(), axes.rend(), 0);
  if (!plain) random.shuffle(axes);
  piece.strides.resize(axes.size());
  std::int64_t stride = 1;
  for (const std::size_t axis : axes) {
    if (!plain && random.one_in(3)) stride += random.between(1, 2);
    piece.strides[axis] = stride;
    stride *= held.box[axis].size();
  }
  size += stride;
  if (plain) piece.strides.clear();
}

std::vector<Interval> gaps_of(const Buffer& buffer) {
  std::vector<bool> taken(buffer.shape.front());
  for (const Piece& piece : buffer.pieces) {
    for_each_element(piece, [&](std::int64_t /*number*/, std::int64_t place) { taken.at(place) = true; });
  }
  std::vector<Interval> gaps;
  for (std::int64_t place = 0; place < std::ssize(taken); ++place) {
    if (taken[place]) continue;
    if (gaps.empty() || gaps.back().end != place) gaps.push_back({place, place});
    ++gaps.back().end;
  }
  return gaps;
}

std::vector<Buffer> random_buffers(Random& random, std::vector<WeightBox> held, Use use) {
  random.shuffle(held);
  std::vector<Buffer> buffers;
  for (auto next = held.begin(); next != held.end();) {
    const Weight& first = *next->weight;
    // Names repeat across ranks, whatever the buffers hold.
    Buffer buffer{"b" + std::to_string(buffers.size()),
                  first.fixed_type.value_or(random.pick({DType::f32, DType::bf16, DType::f16})),
                  {0},
                  {}};
    if (use != Use::source && random.one_in(3)) buffer.delivery = Delivery::tensors;
    buffer.with_previous = buffer.delivery == Delivery::tensors && random.one_in(3);
    // A subset may not cover just a part of what is delivered whole.
    const bool fusible = use != Use::target_of_subset || buffer.delivery == Delivery::shards;
    if (!fusible) buffer.name = first.tensor.name;
    do {
      append(random, *next++, buffer);
    } while (fusible && next != held.end() && next->weight->fixed_type == first.fixed_type && random.one_in(2));
    if (use != Use::source) buffer.padding = gaps_of(buffer);
    buffers.push_back(std::move(buffer));
  }
  return buffers;
}

Side random_side(Random& random, const std::vector<Weight>& weights, Use use, int processes) {
  std::vector<std::vector<WeightBox>> held(random.between(1, 4));
  for (const Weight& weight : weights) {
    std::vector<WeightBox> tiles;
    // Only a target's boxes may overlap.
    for (int tilings = use != Use::source && random.one_in(4) ? 2 : 1; tilings > 0; --tilings) {
      std::ranges::copy(random_tiles(random, weight), std::back_inserter(tiles));
    }
    for (const WeightBox& box : tiles) {
      for (int copies = random.pick({1, 1, 1, 2, 3}); copies > 0; --copies) {
        held[random.between(0, std::ssize(held) - 1)].push_back(box);
      }
    }
  }
  Ranks ranks;
  for (const std::vector<WeightBox>& list : held) {
    // Ranks that are alike read the same buckets.
    const std::vector<Buffer> buffers = random_buffers(random, list, use);
    ranks.insert(ranks.end(), random.pick({1, 1, 2, 3}), buffers);
  }
  random.shuffle(ranks);
  std::vector<int> hosts(ranks.size());
  for (int& host : hosts) host = random.between(0, processes - 1);
  return Side(std::move(ranks)).on(hosts);
}

}  // namespace

Pairing random_pairing(Random& random, int processes) {
  const std::vector<Weight> weights = random_weights(random);
  std::optional<Names> only;
  if (random.one_in(4)) only = Names{weights.back().tensor.name};
  for (std::size_t index = 0; only && index + 1 < weights.size(); ++index) {
    if (random.one_in(2)) only->push_back(weights[index].tensor.name);
  }
  Side source = random_side(random, weights, Use::source, processes);
  source.on_demand = random.one_in(4);
  return {std::move(source), random_side(random, weights, only ? Use::target_of_subset : Use::target, processes), only};
}

Pairing random_transformed_pairing(Random& random, int processes) {
  constexpr std::int64_t kBlock = 128;
  std::vector<Weight> offered{{{"norm", Shape(random.between(0, 1), random.pick({5, 64}))}, {}},
                              {.tensor = {"bias", {3, 8}}, .fixed_type = {}, .interleave = {1, 2}}};
  std::vector<Weight> wanted = offered;
  const auto give_addend = [&](Weight& weight) {
    weight.fixed_type = random.pick({DType::f32, DType::bf16, DType::f16});
    weight.addend = random.pick({1.0F, -0.3F});
  };
  if (!random.one_in(4)) give_addend(offered.front());
  const auto add = [&](std::vector<Weight>& weights, const Tensor& matrix, bool in_fp8, std::int64_t grain) {
    if (!in_fp8) return weights.push_back({matrix, {}});
    const Shape blocks{(matrix.shape[0] + kBlock - 1) / kBlock, (matrix.shape[1] + kBlock - 1) / kBlock};
    weights.push_back({matrix, DType::f8_e4m3, grain});
    weights.push_back({{matrix.name + "_scale_inv", blocks}, DType::f32});
  };
  for (int index = random.between(1, 3); index > 0; --index) {
    Tensor matrix{"m" + std::to_string(index), {random.between(1, 300), random.between(1, 40)}};
    if (random.one_in(5)) matrix.shape = {random.between(128, 140), random.between(128, 170)};
    // Vectors need that.
    if (random.one_in(3)) matrix.shape = {(matrix.shape[0] + 15) / 16 * 16, (matrix.shape[1] + 15) / 16 * 16};
    if (random.one_in(2)) std::swap(matrix.shape[0], matrix.shape[1]);
    add(offered, matrix, random.one_in(3), 1);
    if (!offered.back().fixed_type && random.one_in(4)) give_addend(offered.back());
    add(wanted, matrix, !random.one_in(3), kBlock);
    if (random.one_in(2)) continue;
    const std::int64_t rank = random.between(1, 4);
    offered.push_back({{matrix.name + ".lora_A", {rank, matrix.shape[1]}}, {}});
    offered.push_back({{matrix.name + ".lora_B", {matrix.shape[0], rank}}, {}});
    offered.push_back({{matrix.name + ".lora_scale", {}}, {}});
  }
  Side source = random_side(random, offered, Use::source, processes);
  source.on_demand = random.one_in(4);
  return {std::move(source), random_side(random, wanted, Use::target, processes), {}};
}

}  // namespace reshard::test
