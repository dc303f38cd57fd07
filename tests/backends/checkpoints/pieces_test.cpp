// Files are written and compared whatever the pieces of their layouts: transposed, gapped, interleaved, or with
// addends.

#include <cstring>

#include "backends/checkpoints/compare/comparison.h"
#include "backends/checkpoints/safetensors/file_sink.h"
#include "interface/layout/view.h"
#include "support/catch.h"
#include "support/layouts.h"
#include "support/random_layouts.h"
#include "support/scratch.h"

namespace reshard::test {
namespace {

/// Each rank's buffers in a file of their own.
class StoredSide {
 public:
  StoredSide(const Side& side, const std::function<void(Shards&)>& fill)
      : checkpoint_{{}, "test", Config("{}", "test"), {}, side.layout, {}} {
    for (const std::vector<Buffer>& buffers : side.ranks) {
      Shards shards(buffers);
      fill(shards);
      std::string bytes = "a header";
      std::vector<checkpoints::Place>& places = checkpoint_.places.emplace_back();
      for (const Memory memory : shards.memory()) {
        places.push_back({nullptr, std::ssize(bytes)});
        bytes.append(reinterpret_cast<const char*>(memory.data()), memory.size());
      }
      const std::filesystem::path path = scratch_ / std::to_string(checkpoint_.places.size());
      write_bytes(path, bytes);
      const auto file = std::make_shared<const InputFile>(path);
      for (checkpoints::Place& place : places) place.file = file;
    }
  }

  [[nodiscard]] TensorVerdict compare(const StoredSide& other, const std::string& tensor) const {
    const Both<StoredIndex> indices{StoredIndex(checkpoint_), StoredIndex(other.checkpoint_)};
    TensorVerdict verdict{tensor};
    compare_tensors({indices[0].at(*indices[0].find(tensor)), indices[1].at(*indices[1].find(tensor))}, {}, verdict);
    return verdict;
  }

 private:
  Scratch scratch_;
  checkpoints::Checkpoint checkpoint_;
};

Side holding(const View& view, DType dtype) { return Side(Ranks{{view.as_buffer("held", dtype)}}); }

TEST_CASE("even and odd columns that are stored transposed equal the plain tensor, but for an element that differs") {
  const Tensor stack{"stack", {2, 530, 140}};
  const View rows = View(stack).transpose(1, 2);
  const StoredSide split(holding(View::concat({rows.every(1, 2, 0), rows.every(1, 2, 1)}, 1), DType::bf16),
                         [](Shards& shards) { shards.write_weights(1); });
  const Side cut(Ranks{{Buffer::holding(stack, {{0, 2}, {0, 530}, {0, 33}}, DType::bf16)},
                       {Buffer::holding(stack, {{0, 2}, {0, 530}, {33, 140}}, DType::bf16)}});
  const StoredSide same(cut, [](Shards& shards) { shards.write_weights(1); });
  CHECK(split.compare(same, "stack").status == TensorVerdict::Status::same);

  const StoredSide changed(holding(View(stack), DType::bf16), [](Shards& shards) {
    shards.write_weights(1);
    shards.memory(0)[((530 + 520) * 140 + 77) * std::size_t{2}] ^= std::byte{1};
  });
  const std::optional<Mismatch> mismatch = changed.compare(split, "stack").mismatch;
  REQUIRE(mismatch);
  CHECK(mismatch->elements == 1);
  CHECK(mismatch->example == Index{1, 520, 77});
  CHECK(mismatch->bounds == Box{{1, 2}, {520, 521}, {77, 78}});
}

TEST_CASE("a stored tensor is compared with its addend added, in its own type") {
  const auto stored = [](const View& view, const std::vector<std::uint16_t>& bits) {
    return StoredSide(holding(view, DType::bf16),
                      [&](Shards& shards) { std::memcpy(shards.memory(0).data(), bits.data(), 2 * bits.size()); });
  };
  const View norm({"norm", {3}});
  // 0.5, -1 and 2^-9, which is lost beside 1.
  const std::vector<std::uint16_t> held{0x3f00, 0xbf80, 0x3b00};
  const StoredSide centered = stored(norm.with_addend(1), held);
  CHECK(centered.compare(stored(norm, {0x3fc0, 0, 0x3f80}), "norm").status == TensorVerdict::Status::same);
  CHECK(centered.compare(stored(norm, held), "norm").status == TensorVerdict::Status::different);
}

TEST_CASE("the slabs of a random target fill its buffers") {
  for (int seed = 0; seed < 60; ++seed) {
    CAPTURE(seed);
    Random random(seed);
    const Side target = random_pairing(random, 1).target;
    const checkpoints::Slabs slabs = checkpoints::cut_into_slabs(target.layout, random.pick({200, 5000}));
    for (int rank = 0; rank < target.layout.ranks(); ++rank) {
      Shards parts(slabs.layout.buffers(rank));
      parts.write_weights(1);
      Shards files(target.ranks[rank]);
      for (const Memory memory : files.memory()) std::ranges::fill(memory, std::byte{0});
      for (std::size_t index = 0; index < parts.buffers().size(); ++index) {
        const Buffer& slab = parts.buffers()[index];
        for (const Interval& range : slab.padding) {
          const std::int64_t size = size_of(slab.dtype);
          std::ranges::fill(parts.memory(index).subspan(range.begin * size, range.size() * size), std::byte{0});
        }
        const auto [buffer, offset] = slabs.origins[rank][index];
        std::ranges::copy(parts.memory(index), files.memory(buffer).begin() + offset);
      }
      REQUIRE(files.fault(1).empty());
    }
  }
}

}  // namespace
}  // namespace reshard::test
