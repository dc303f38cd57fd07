// The CPU's copies and casts, with every instruction set that this CPU has.

#include <cstring>

#include <hwy/targets.h>

#include "backends/devices/cpu/cpu_device.h"
#include "interface/overflow.h"
#include "interface/support/fail.h"
#include "support/catch.h"
#include "support/random.h"
#include "support/reference_digest.h"
#include "support/scratch.h"
#include "support/shards.h"

namespace reshard::test {
namespace {

/// One way to run a copy.
struct Variant {
  std::int64_t instructions;
  bool bypass_cache;

  [[nodiscard]] std::string name() const {
    return fmt::format("{}, {}", hwy::TargetName(instructions), bypass_cache ? "streaming" : "cached");
  }

  /// The copy is from buffer 0 to buffer 1. Returns the offset of an element that has overflowed.
  std::optional<std::int64_t> run(const Copy& copy, Memory from, Memory to,
                                  std::span<PartialDigest> partials = {}) const {
    static CpuDevice device(1);
    const std::array<Location, 2> buffers{Location{from.data()}, Location{to.data()}};
    hwy::SetSupportedTargetsForTest(instructions);
    device.launch(
        {.copies = std::span(&copy, 1), .buffers = buffers, .bypass_cache = bypass_cache, .partials = partials}, 0);
    device.drain();
    hwy::SetSupportedTargetsForTest(0);
    try {
      if (const std::exception_ptr failure = device.take_failure()) std::rethrow_exception(failure);
    } catch (const OverflowError& error) {
      return error.where.offset;
    }
    return std::nullopt;
  }
};

const std::vector<Variant>& variants() {
  static const std::vector<Variant> all = [] {
    std::vector<Variant> found;
    for (std::int64_t left = hwy::SupportedTargets(); left != 0; left &= left - 1) {
      for (const bool bypass_cache : {false, true}) found.push_back({left & -left, bypass_cache});
    }
    return found;
  }();
  return all;
}

/// One side of a copy. The offset and the strides are in elements.
struct MemoryView {
  DType dtype;
  Strides strides;
  std::int64_t offset = 0;
  std::size_t skew = 0;

  [[nodiscard]] Copy::End end(std::int32_t buffer) const {
    const std::int64_t size = size_of(dtype);
    return {offset * size, strides[0] * size, strides[1] * size, buffer, dtype};
  }

  [[nodiscard]] Shards memory(const Shape& shape) const {
    const std::int64_t elements = offset + (shape[0] - 1) * strides[0] + (shape[1] - 1) * strides[1] + 1;
    Shards shards({{"buffer", dtype, {elements}, {{{"matrix", shape}, whole(shape), offset, strides}}}});
    shards.scramble(skew);
    return shards;
  }
};

/// How a copy's matrix lies in its tensor.
struct InTensor {
  bool is_transposed = false;
  std::int64_t ways = 1;  ///< It has one of every so many columns,
  std::int64_t way = 0;   ///< from this one on.
};

/// Checks every byte of the target, those between and around its rows too, and the partial digest.
void check_copy(std::int32_t rows, std::int32_t columns, const MemoryView& from, const MemoryView& to,
                const InTensor& in_tensor = {}) {
  Shards source = from.memory({rows, columns});
  source.write_weights(1);
  const Shards blank = to.memory({rows, columns});
  Shards expected = blank;
  expected.write_weights(1);
  // For the partial digest, the matrix is part of a wider one, and starts anywhere in a block.
  const std::int64_t margin = std::int64_t{509} * ((rows + columns) % 3);
  const auto [is_transposed, ways, way] = in_tensor;
  const std::int64_t height = is_transposed ? columns : rows;
  const std::int64_t width = (is_transposed ? rows : columns) + margin;
  Piece piece{{"wide", {height + 1, width * ways}}, {{1, height + 1}, {margin, width}}, to.offset, to.strides};
  Copy::Place place{(width + margin) * ways + way, width * ways, ways, 0};
  if (is_transposed) {
    std::ranges::reverse(piece.strides);
    std::swap(place.row_stride, place.column_stride);
  }
  if (ways > 1) {
    piece.interleave = {1, ways};
    piece.box.push_back({way, way + 1});
    piece.strides.push_back(1);
  }
  const Digest digest = reference_digest(piece, to.dtype, expected.memory(0));
  for (const Variant& variant : variants()) {
    Shards target = blank;
    PartialDigest partial{reference_key(piece.tensor)};
    variant.run({from.end(0), to.end(1), rows, columns, place}, source.memory(0), target.memory(0), {&partial, 1});
    if (target.same_bytes(expected) && partial.digest == digest && partial.elements == std::int64_t{rows} * columns)
      continue;
    CAPTURE(variant.name(), rows, columns, to_string(from.dtype), from.strides, to_string(to.dtype), to.strides);
    FAIL((target.same_bytes(expected) ? "the partial digest is wrong" : target.fault(1)));
  }
  SUCCEED();
}

using Types = std::pair<DType, DType>;

std::vector<Types> casts() {
  using enum DType;
  return {{f32, bf16}, {f32, f16}, {bf16, f32}, {bf16, f16}, {f16, f32}, {f16, bf16}};
}

std::vector<Types> casts_and_copies() {
  std::vector<Types> all = casts();
  for (const DType dtype : {DType::u8, DType::bf16, DType::i32, DType::f64}) all.emplace_back(dtype, dtype);
  return all;
}

/// What tests/data/make/record_casts.py gave to PyTorch.
Bytes cast_inputs(DType dtype) {
  Bytes bytes(dtype == DType::f32 ? 1 << 22 : 1 << 17);
  std::byte* next = bytes.data();
  const auto append = [&](int half) {
    *next++ = static_cast<std::byte>(half);
    *next++ = static_cast<std::byte>(half >> 8);
  };
  for (int high = 0; high < 1 << 16; ++high) {
    if (dtype != DType::f32) {
      append(high);
      continue;
    }
    for (const int low : {0x0000, 0x0001, 0x0fff, 0x1000, 0x1001, 0x1fff, 0x2000, 0x3000, 0x4000, 0x7fff, 0x8000,
                          0x8001, 0xc000, 0xefff, 0xf000, 0xffff}) {
      append(low);
      append(high);
    }
  }
  return bytes;
}

std::string hash_with_one_nan(Memory values, DType dtype) {
  const std::int64_t size = size_of(dtype);
  const std::uint32_t infinity = dtype == DType::f32 ? 0x7f800000 : dtype == DType::bf16 ? 0x7f80 : 0x7c00;
  const std::uint32_t magnitude = dtype == DType::f32 ? 0x7fffffff : 0x7fff;
  for (std::byte *at = values.data(), *end = at + values.size(); at != end; at += size) {
    std::uint32_t bits = 0;
    std::memcpy(&bits, at, size);
    if ((bits & magnitude) > infinity) std::memset(at, 0xff, size);
  }
  return hash_of(values);
}

TEST_CASE("casts equal PyTorch's, bit for bit on everything but NaN payloads", "[serial]") {
  const auto [from, to] = GENERATE(from_range(casts()));
  const std::string recorded = read_bytes(data("recorded/casts.json"));
  Bytes input = cast_inputs(from);
  const auto count = static_cast<std::int32_t>(std::ssize(input) / size_of(from));
  for (const Variant& variant : variants()) {
    // One long row, rows shorter than any vector, and a transposed view.
    for (const Shape& strides : {Shape{count, 1}, Shape{4, 1}, Shape{1, 256}}) {
      CAPTURE(variant.name(), strides);
      const auto columns = static_cast<std::int32_t>(strides[1] == 1 ? strides[0] : count / strides[1]);
      Bytes output(count * size_of(to));
      variant.run({MemoryView{from, strides}.end(0), MemoryView{to, strides}.end(1), count / columns, columns}, input,
                  output);
      CHECK_THAT(recorded, mentions(fmt::format(R"("{}>{}": "{}")", to_string(from), to_string(to),
                                                hash_with_one_nan(output, to))));
    }
  }
}

TEST_CASE("a finite value that a cast makes infinite is found wherever it lies, and no other is", "[serial]") {
  using enum DType;
  // The last value that fits, the first that does not, and infinity.
  DType from{};
  DType to{};
  std::uint32_t fits = 0;
  std::uint32_t too_large = 0;
  std::uint32_t infinity = 0;
  std::tie(from, to, fits, too_large, infinity) = GENERATE(
      table<DType, DType, std::uint32_t, std::uint32_t, std::uint32_t>({{f32, bf16, 0x7f7f7fff, 0x7f7f8000, 0x7f800000},
                                                                        {f32, f16, 0x477fefff, 0x477ff000, 0x7f800000},
                                                                        {bf16, f16, 0x477f, 0x4780, 0x7f80}}));
  const std::int64_t size = size_of(from);
  for (int seed = 0; seed < 150; ++seed) {
    Random random(seed);
    const int columns = random.pick({random.between(1, 40), random.between(41, 500), random.between(501, 2000)});
    const int rows = random.between(1, 4000 / columns);
    const MemoryView source{from, random.one_in(5) ? Strides{1, rows} : Strides{columns + 1, 1}, 3};
    const MemoryView target{to, {columns + random.pick({0, 5}), 1}, random.between(0, 31)};
    Bytes input((source.offset + std::int64_t{rows} * (columns + 1)) * size);
    Bytes output((target.offset + rows * target.strides[0]) * size_of(to));
    const auto put = [&](std::uint32_t bits) {
      const std::int64_t column = random.pick({0, columns - 1, random.between(0, columns - 1)});
      const std::int64_t at =
          source.offset + random.between(0, rows - 1) * source.strides[0] + column * source.strides[1];
      if (random.one_in(2)) bits |= 1U << (8 * size - 1);
      std::memcpy(&input[at * size], &bits, size);
      return at * size;
    };
    put(fits);
    if (random.one_in(2)) put(infinity + random.between(0, 1));
    const std::optional<std::int64_t> wanted = random.one_in(3) ? std::nullopt : std::optional(put(too_large));
    for (const Variant& variant : variants()) {
      CAPTURE(seed, variant.name(), to_string(from), to_string(to));
      REQUIRE(variant.run({source.end(0), target.end(1), rows, columns}, input, output) == wanted);
    }
  }
}

TEST_CASE("rows of every short length are copied", "[serial]") {
  const auto [from, to] = GENERATE(from_range(casts_and_copies()));
  for (std::int32_t columns = 1; columns <= 140; ++columns) {
    check_copy(40, columns, {from, {columns + 3, 1}}, {to, {columns, 1}, columns % 64});
  }
}

TEST_CASE("a row is copied to every alignment", "[serial]") {
  const auto [from, to] = GENERATE(from_range(casts_and_copies()));
  for (std::size_t skew = 0; skew < 64; ++skew)
    check_copy(1, 4200, {from, {0, 1}, 0, 63 - skew}, {to, {0, 1}, 0, skew});
}

TEST_CASE("rows of several MiB are copied", "[serial]") {
  const auto [from, to] =
      GENERATE(Types{DType::f64, DType::f64}, Types{DType::f32, DType::bf16}, Types{DType::f16, DType::f32});
  const auto columns = static_cast<std::int32_t>((3 << 20) / std::max(size_of(from), size_of(to)) + 37);
  check_copy(2, columns, {from, {columns + 1, 1}, 3}, {to, {columns + 5, 1}, 1});
}

TEST_CASE("random strided views are copied to one another", "[serial]") {
  const std::vector<Types> types = casts_and_copies();
  for (int seed = 0; seed < 800; ++seed) {
    CAPTURE(seed);
    Random random(seed);
    // Kernels change their ways at powers of two.
    const int bits = random.between(0, 14);
    const int columns =
        std::max(1, random.one_in(2) ? (1 << bits) + random.between(-1, 1) : random.between(1, 1 << bits));
    const int rows = random.between(1, std::min(300, 30'000 / columns));
    const auto view = [&](DType dtype) {
      const int gap = random.pick({0, 0, random.between(1, 70)});
      const int step = random.one_in(10) ? 2 : 1;
      return MemoryView{dtype, random.one_in(10) ? Strides{1, rows + gap % 4} : Strides{columns * step + gap, step},
                        random.between(0, 63), random.pick<std::size_t>({0, 0, 0, 1, 2})};
    };
    const auto [from, to] = types[seed % types.size()];
    const MemoryView source = view(from);
    check_copy(rows, columns, source, view(to));
  }
}

TEST_CASE("views are transposed and interleaved, and digested however they lie in their tensor", "[serial]") {
  const std::vector<Types> types = casts_and_copies();
  for (int seed = 0; seed < 300; ++seed) {
    CAPTURE(seed);
    Random random(seed);
    // Around the sides of a square in registers, of a tile, and of a block of the digest.
    int rows = random.pick({random.between(1, 18), random.between(60, 70)});
    int columns = random.pick({random.between(1, 40), random.between(120, 135), random.between(250, 530)});
    if (random.one_in(2)) std::swap(rows, columns);
    const auto view = [&](DType dtype) {
      const int gap = random.pick({0, 3});
      const int step = random.pick({1, 1, 1, 2, 2, 3});
      return MemoryView{dtype,
                        random.one_in(2) ? Strides{step, rows * step + gap} : Strides{columns * step + gap, step},
                        random.between(0, 9), random.pick<std::size_t>({0, 0, 1})};
    };
    const auto [from, to] = types[seed % types.size()];
    const MemoryView source = view(from);
    const MemoryView target = view(to);
    const int ways = random.pick({1, 2, 2, 3});
    check_copy(rows, columns, source, target, {random.one_in(2), ways, random.between(0, ways - 1)});
  }
}

TEST_CASE("every value of every type is digested as the definition says") {
  for (int type = 0; type <= static_cast<int>(DType::c64); ++type) {
    const auto dtype = static_cast<DType>(type);
    const std::int32_t count = size_of(dtype) == 2 ? 1 << 16 : 1 << 10;
    Bytes values(count * size_of(dtype));
    Random random(type);
    for (std::int64_t index = 0; index < count; ++index) {
      const std::uint64_t bits = random.bits() << 16 | index;
      std::memcpy(&values[index * size_of(dtype)], &bits, size_of(dtype));
    }
    const Piece piece{{"values", {count}}, {{0, count}}};
    const Digest digest = reference_digest(piece, dtype, values);
    const MemoryView view{dtype, {0, 1}};
    for (const Variant& variant : variants()) {
      CAPTURE(variant.name(), to_string(dtype));
      PartialDigest partial{reference_key(piece.tensor)};
      variant.run({view.end(0), view.end(Copy::kNowhere), 1, count, {0, 0, 1, 0}}, values, {}, {&partial, 1});
      CHECK(partial.digest == digest);
    }
  }
}

TEST_CASE("a source may repeat its elements, as an expanded tensor does") {
  Bytes row{std::byte{1}, std::byte{2}};
  for (const Variant& variant : variants()) {
    Bytes rows(4);
    variant.run({MemoryView{DType::u8, {0, 1}}.end(0), MemoryView{DType::u8, {2, 1}}.end(1), 2, 2}, row, rows);
    CHECK(rows == Bytes{row[0], row[1], row[0], row[1]});
    variant.run({MemoryView{DType::u8, {1, 0}}.end(0), MemoryView{DType::u8, {2, 1}}.end(1), 2, 2}, row, rows);
    CHECK(rows == Bytes{row[0], row[0], row[1], row[1]});
  }
}

TEST_CASE("a device finishes a batch for every event, and drains") {
  CpuDevice device(GENERATE(1, 3));
  Bytes source(Device::kEvents, std::byte{7});
  const std::array buffers{Location{source.data()}};
  const Copy copy{MemoryView{DType::u8, {0, 1}}.end(0), MemoryView{DType::u8, {0, 1}}.end(Copy::kBucket), 1, 1};
  for (int round = 0; round < 4; ++round) {
    Bytes buckets(source.size());
    for (int event = 0; event < Device::kEvents; ++event) {
      device.launch({.copies = std::span(&copy, 1), .buffers = buffers, .bucket = &buckets[event]}, event);
    }
    if (round % 2 == 0) device.drain();
    for (int event = 0; round % 2 == 1 && event < Device::kEvents; ++event) {
      while (!device.finished(event)) device.help();
    }
    CHECK(buckets == source);
    CHECK_FALSE(device.help());
  }
}

}  // namespace
}  // namespace reshard::test
