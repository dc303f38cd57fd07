// The code for a bucket's changes.

#include <algorithm>

#include "backends/transports/delta/delta_code.h"
#include "backends/transports/delta/running_digest.h"
#include "interface/layout/geometry.h"
#include "support/catch.h"
#include "support/instruction_sets.h"
#include "support/random.h"
#include "support/shards.h"

namespace reshard::test {
namespace {

Bytes random_bytes(Random& random, std::size_t size) {
  Bytes bytes(size);
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(random.bits());
  return bytes;
}

Bytes with_changes(Random& random, Bytes bytes, int rarity) {
  for (std::byte& byte : bytes) {
    if (random.one_in(rarity)) byte ^= static_cast<std::byte>(1 << random.between(0, 7));
  }
  return bytes;
}

Bytes bytes_of(std::initializer_list<int> values) {
  Bytes bytes;
  for (const int value : values) bytes.push_back(static_cast<std::byte>(value));
  return bytes;
}

/// Nothing if the bucket would go whole.
std::optional<Bytes> code_between(const Bytes& before, const Bytes& after) {
  std::vector<std::uint32_t> units(most_changes_in(before.size()));
  const std::optional<Units> changed = find_differences(after, before, units);
  if (!changed) return std::nullopt;
  Bytes code(before.size());
  code.resize(encode_changes(after, *changed, code).size());
  return code;
}

TEST_CASE("every instruction set finds the units that differ, or that they are too many") {
  for (int seed = 0; seed < 40; ++seed) {
    CAPTURE(seed);
    Random random(seed);
    const Bytes before = random_bytes(random, std::size_t{2} * random.pick({1, 1023, 1024, 5000}));
    const Bytes after = with_changes(random, before, random.pick({1, 3, 100}));
    std::vector<std::uint32_t> wanted;
    for (std::uint32_t at = 0; at < before.size(); at += 2) {
      if (before[at] != after[at] || before[at + 1] != after[at + 1]) wanted.push_back(at / 2);
    }
    with_each_instruction_set([&] {
      std::vector<std::uint32_t> room(wanted.size());
      CHECK(std::ranges::equal(find_differences(before, after, room).value(), wanted));
      if (!wanted.empty()) CHECK_FALSE(find_differences(before, after, std::span(room).subspan(1)));
    });
  }
}

TEST_CASE("changes are coded as gaps and new values") {
  const Bytes before(40'000);
  Bytes after = before;
  after[0] = std::byte{1};
  after[3] = std::byte{0x80};
  after[1023] = std::byte{7};
  after[1024 + 2 * 0x4081] = std::byte{9};
  CHECK(code_between(before, after) == bytes_of({0, 1, 0, 0, 0, 0x80, 0xfd, 3, 0, 7, 0x81, 0x81, 1, 9, 0}));
}

TEST_CASE("changes of any density are lossless, safe to apply twice, and never longer than their bucket") {
  for (int seed = 0; seed < 200; ++seed) {
    CAPTURE(seed);
    Random random(seed);
    const Bytes before = random_bytes(random, std::size_t{64} * random.pick({1, 2, 100, 1000}));
    const int rarity = random.pick({1, 2, 3, 100, 40'000});
    const Bytes after = with_changes(random, before, rarity);
    const std::optional<Bytes> code = code_between(before, after);
    if (rarity == 1) CHECK_FALSE(code);
    if (rarity >= 100) CHECK(code);
    if (!code) continue;
    CHECK(code->size() < before.size());
    Bytes received = before;
    for (int time = 0; time < 2; ++time) {
      CHECK(apply_changes(*code, received));
      CHECK(received == after);
    }
  }
}

TEST_CASE("a digest that follows the changes is that of the whole bucket") {
  for (int seed = 0; seed < 100; ++seed) {
    CAPTURE(seed);
    Random random(seed);
    std::vector<Copy> contents;
    std::int64_t bytes = 0;
    for (int index = 0; index < 3; ++index) {
      const DType dtype = random.pick({DType::bf16, DType::bf16, DType::f32, DType::f8_e4m3});
      const std::int64_t size = size_of(dtype);
      const std::int32_t columns = random.pick({1, 47, 3000});
      const Copy::End end{bytes, (columns + random.pick({0, 20})) * size, size, Copy::kBucket, dtype};
      const Copy::Place place{random.between(0, 5000), 4001, 1, random.between(0, 1), random.between(0, 1)};
      bytes += round_up(end.row_stride * contents.emplace_back(Copy{end, end, 9, columns, place}).rows, 64);
    }
    std::vector<PartialDigest> followed(10);
    for (PartialDigest& partial : followed) partial.key = random.bits();
    std::vector<PartialDigest> whole = followed;

    const Bytes before = random_bytes(random, bytes);
    const Bytes after = with_changes(random, before, random.pick({10, 300}));
    std::vector<std::uint32_t> units(bytes);
    RunningDigest digest(contents);
    digest.take_anew(before, followed);
    digest.follow(after, before, find_differences(after, before, units).value(), followed);
    digest.add_to(followed);
    digest.take_anew(after, whole);
    digest.add_to(whole);
    CHECK(std::ranges::equal(followed, whole, {}, &PartialDigest::digest, &PartialDigest::digest));
  }
}

TEST_CASE("a code that is cut short or leaves its bucket is refused") {
  Bytes bucket(64);
  CHECK(apply_changes(bytes_of({31, 1, 1}), bucket));
  for (const Bytes& code : {bytes_of({32, 1, 1}), bytes_of({31, 1, 1, 0, 1, 1}), bytes_of({0, 1}), bytes_of({0x80}),
                            bytes_of({0xff, 0xff, 0xff, 0xff, 0x7f, 1, 1}), Bytes(20, std::byte{0x80})}) {
    CHECK_FALSE(apply_changes(code, bucket));
  }
}

}  // namespace
}  // namespace reshard::test
