// The code for a bucket's changes.

#include <algorithm>

#include "resharder/delta_code.h"
#include "support/catch.h"
#include "support/random.h"
#include "support/shards.h"

namespace reshard::test {
namespace {

Bytes random_bytes(Random& random, std::size_t size) {
  Bytes bytes(size);
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(random.bits());
  return bytes;
}

Bytes bytes_of(std::initializer_list<int> values) {
  Bytes bytes;
  for (const int value : values) bytes.push_back(static_cast<std::byte>(value));
  return bytes;
}

TEST_CASE("changes are coded as gaps and new values") {
  Bytes snapshot(1024);
  Bytes bucket = snapshot;
  bucket[0] = std::byte{1};
  bucket[3] = std::byte{0x80};
  bucket[1023] = std::byte{7};
  Bytes code(bucket.size());
  code.resize(encode_changes(bucket, snapshot, code).value());
  CHECK(code == bytes_of({0, 1, 0, 0, 0, 0x80, 0xfd, 3, 0, 7}));
}

TEST_CASE("changes of any density are lossless, safe to apply twice, and never longer than their bucket") {
  for (int seed = 0; seed < 200; ++seed) {
    CAPTURE(seed);
    Random random(seed);
    const Bytes before = random_bytes(random, std::size_t{64} * random.pick({1, 2, 100, 1000}));
    Bytes after = before;
    const int rarity = random.pick({1, 2, 3, 100, 40'000});
    for (std::byte& byte : after) {
      if (random.one_in(rarity)) byte ^= static_cast<std::byte>(1 << random.between(0, 7));
    }
    Bytes snapshot = before;
    Bytes code(before.size());
    const std::optional<std::size_t> length = encode_changes(after, snapshot, code);
    CHECK(snapshot == after);
    if (rarity == 1) CHECK_FALSE(length);
    if (rarity >= 100) CHECK(length);
    if (!length) continue;
    CHECK(*length < before.size());
    Bytes received = before;
    for (int time = 0; time < 2; ++time) {
      CHECK(apply_changes(ConstMemory(code).first(*length), received));
      CHECK(received == after);
    }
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
