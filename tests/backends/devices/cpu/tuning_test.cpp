// What is there only for speed must choose well, and change no byte.

#include <algorithm>

#include "backends/devices/cpu/batch.h"
#include "backends/devices/cpu/pack_tuner.h"
#include "interface/support/posix.h"
#include "resharder/plan/copy_table.h"
#include "resharder/plan/fused_routes.h"
#include "support/catch.h"

namespace reshard::test {
namespace {

constexpr std::size_t kCycle = PackTuner::kRound * PackTuner::kRoundsPerTrial;

/// Packs a cycle of buckets at the given costs, and returns the share of them that was streamed.
double streamed(PackTuner& tuner, double cached_cost, double streaming_cost) {
  double count = 0;
  for (std::size_t bucket = 0; bucket < kCycle; ++bucket) {
    const bool streaming = tuner.stores() == Stores::streaming;
    count += streaming ? 1 : 0;
    const double interruption = bucket % 5 == 0 && !streaming ? 1000 : 0;
    tuner.record((streaming ? streaming_cost : cached_cost) + interruption);
  }
  return count / kCycle;
}

TEST_CASE("the way of writing buckets follows the cheaper one as costs change") {
  PackTuner tuner;
  CHECK(streamed(tuner, 6, 8) < 0.1);
  CHECK(streamed(tuner, 16, 8) > 0.9);
  CHECK(streamed(tuner, 6, 8) < 0.1);
  CHECK(streamed(tuner, 8.5, 8) < 0.1);
}

/// Copies of bytes from buffer 0 to the bucket, where each row follows the one before.
class Packing {
 public:
  Packing() {
    for (std::size_t at = 0; at < from_.size(); ++at) from_[at] = static_cast<std::byte>(at % 251);
  }

  void add(std::int64_t offset, std::int32_t rows, std::int32_t bytes, std::int64_t stride) {
    copies_.push_back({{offset, stride, 1, 0}, {std::ssize(wanted_), bytes, 1, Copy::kBucket}, rows, bytes});
    for (std::int64_t row = 0; row < rows; ++row) {
      std::copy_n(from_.begin() + offset + row * stride, bytes, std::back_inserter(wanted_));
    }
  }

  /// Whether `run`, given the batch, fills the bucket rightly.
  template <class Run>
  bool works(Run run) {
    const Mapping bucket = Mapping::anonymous(wanted_.size());
    const std::array buffers{Location{from_.data()}};
    run(Batch{.copies = copies_, .buffers = buffers, .bucket = bucket.bytes().data()});
    return std::ranges::equal(bucket.bytes(), wanted_);
  }

 private:
  std::vector<std::byte> from_ = std::vector<std::byte>(200'000);
  std::vector<Copy> copies_;
  std::vector<std::byte> wanted_;
};

TEST_CASE("pairs of copies, streaming and prefetching change no byte") {
  Packing packing;
  // Half lines, odd short rows, and rows longer than a band; each as a pair.
  for (const auto [rows, bytes] : {std::array{300, 96}, {701, 33}, {3, 20'001}}) {
    packing.add(0, rows, bytes, std::int64_t{3} * bytes);
    packing.add(bytes, rows, bytes, std::int64_t{3} * bytes);
  }
  packing.add(3, 1, 150'001, 0);
  packing.add(5, 30, 4097, 6000);
  packing.add(0, 900, 2, 0);
  packing.add(199'999, 1, 1, 0);

  for (const Stores stores : {Stores::cached, Stores::streaming}) {
    CHECK(packing.works([&](const Batch& batch) { run_batch(batch, {}, stores); }));
  }
  for (const Prefetcher::Style& style : {Prefetcher::Style{1, 8192, true}, Prefetcher::Style{8, 32768, false}}) {
    CHECK(packing.works([&](const Batch& batch) {
      Prefetcher ahead(batch, style);
      DigestAccumulator none;
      for (const Copy& copy : batch.copies) {
        run_copy(copy, batch.address_of(copy.from), batch.address_of(copy.to), Stores::cached, ahead, none);
      }
    }));
  }
}

TEST_CASE("pieces of one size at even steps become one copy") {
  const Strides dense{1};
  std::vector<Copy> table;
  for (const auto [from, to] : {std::array{0, 100}, {8, 150}, {16, 200}, {24, 251}, {32, 259}, {48, 0}}) {
    append_copies(table, {{0, 8}}, {0, 8}, {Copy::kBucket, DType::u8, from, dense}, {0, DType::u8, to, dense});
  }
  REQUIRE(table.size() == 3);
  CHECK(table[0].rows == 3);
  CHECK(table[0].from.row_stride == 8);
  CHECK(table[0].to.row_stride == 50);
  CHECK(table[1].columns == 16);
  CHECK(table[2].to.offset == 0);
}

TEST_CASE("a kept part of some rows rides with a sent part beside it, once") {
  const auto route = [](Interval columns, std::vector<int> readers) {
    return Route{{{0, 8}, columns}, {}, nullptr, {}, {0, std::move(readers)}};
  };
  const std::vector<FusedRoute> fused_routes =
      fuse_routes({route({0, 4}, {1}), route({4, 8}, {}), route({8, 12}, {2})}, 0);
  REQUIRE(fused_routes.size() == 2);
  CHECK(fused_routes[0].fused_copy.value().box[1] == Interval{4, 8});
  CHECK_FALSE(fused_routes[1].fused_copy);

  CHECK(fuse_routes({route({0, 4}, {1}), route({8, 12}, {})}, 0).size() == 2);  // Apart.
  CHECK(fuse_routes({route({0, 4}, {1}), route({4, 7}, {})}, 0).size() == 2);   // Another width.
}

}  // namespace
}  // namespace reshard::test
