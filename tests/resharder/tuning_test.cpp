// What is there only for speed must choose well, and change no byte.

#include <algorithm>
#include <numeric>

#include "resharder/cpu/pack_tuner.h"
#include "resharder/trips.h"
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

TEST_CASE("a prefetcher takes any batch in its stride, in either style") {
  std::vector<std::uint8_t> from(200'000);
  std::iota(from.begin(), from.end(), 0);
  const std::array buffers{Location{reinterpret_cast<std::byte*>(from.data())}};
  const auto rows = [](std::int64_t offset, std::int32_t count, std::int32_t bytes, std::int64_t stride) {
    return Copy{{offset, stride, 1, 0}, {0, bytes, 1, Copy::kBucket}, count, bytes};
  };
  const std::vector copies{rows(0, 1, 1, 0),      rows(3, 1, 150'001, 0),  rows(96, 128, 96, 192),
                           rows(0, 128, 96, 192), rows(5, 30, 4097, 6000), rows(0, 900, 2, 0),
                           rows(199'999, 1, 1, 0)};
  const Batch batch{.copies = copies, .buffers = buffers};

  for (const Prefetcher::Style& style : {Prefetcher::Style{1, 8192, true}, Prefetcher::Style{8, 32768, false}}) {
    Prefetcher ahead(batch, style);
    for (const Copy& copy : copies) {
      std::vector<std::uint8_t> wanted;
      for (std::int64_t row = 0; row < copy.rows; ++row) {
        const auto first = from.begin() + copy.from.offset + row * copy.from.row_stride;
        wanted.insert(wanted.end(), first, first + copy.columns);
      }
      std::vector<std::uint8_t> to(wanted.size());
      run_copy(copy, batch.address_of(copy.from), reinterpret_cast<std::byte*>(to.data()), Stores::streaming, ahead);
      CHECK(std::ranges::equal(to, wanted));
    }
  }
}

TEST_CASE("a kept part of short rows rides with a sent part beside it, once") {
  const auto route = [](Interval columns, std::vector<int> readers) {
    return Route{{{0, 8}, columns}, {}, nullptr, {}, {0, std::move(readers)}};
  };
  const std::vector<Trip> trips = shared_trips({route({0, 4}, {1}), route({4, 8}, {}), route({8, 12}, {2})}, 0);
  REQUIRE(trips.size() == 2);
  CHECK(trips[0].rider.value().box[1] == Interval{4, 8});
  CHECK_FALSE(trips[1].rider);

  CHECK(shared_trips({route({0, 4096}, {1}), route({4096, 8192}, {})}, 0).size() == 2);  // Long rows.
  CHECK(shared_trips({route({0, 4}, {1}), route({4, 7}, {})}, 0).size() == 2);           // Another width.
}

}  // namespace
}  // namespace reshard::test
