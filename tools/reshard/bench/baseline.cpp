#include "bench/baseline.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <thread>

#include "backends/devices/cpu/batch.h"
#include "interface/layout/geometry.h"
#include "interface/support/posix.h"

namespace reshard::cli {
namespace {

enum class Method { memcpy, cached_stores, streaming_stores, prefetching_and_streaming };

struct Blocks {
  std::int64_t elements;
  DType from;
  DType to;
  Mapping source = Mapping::anonymous(elements * size_of(from));
  Mapping target = Mapping::anonymous(elements * size_of(to));
};

void copy_range(const Blocks& blocks, Method method, std::int64_t begin, std::int64_t end) {
  constexpr std::int64_t kMaxColumns = std::int64_t{1} << 30;
  const auto source = [&](std::int64_t element) { return &blocks.source.bytes()[element * size_of(blocks.from)]; };
  const auto target = [&](std::int64_t element) { return &blocks.target.bytes()[element * size_of(blocks.to)]; };
  if (method == Method::memcpy) {
    std::memcpy(target(begin), source(begin), (end - begin) * size_of(blocks.to));
    return;
  }
  Copy run{{.column_stride = size_of(blocks.from), .buffer = 0, .dtype = blocks.from},
           {.column_stride = size_of(blocks.to), .buffer = 1, .dtype = blocks.to}};
  for (; begin < end; begin += run.columns) {
    run.columns = static_cast<std::int32_t>(std::min(end - begin, kMaxColumns));
    if (method == Method::prefetching_and_streaming) {
      const std::array buffers{Location{source(begin)}, Location{target(begin)}};
      run_batch({.copies = {&run, 1}, .buffers = buffers, .bypass_cache = true}, {});
    } else {
      run_copy(run, source(begin), target(begin),
               method == Method::streaming_stores ? Stores::streaming : Stores::cached);
    }
  }
  flush_streaming_stores();
}

void copy_all(const Blocks& blocks, Method method, int threads) {
  const auto share = [&](int thread) {
    const Interval range = chunk({0, blocks.elements}, threads, thread);
    if (range.size() > 0) copy_range(blocks, method, range.begin, range.end);
  };
  std::vector<std::jthread> helpers;
  for (int thread = 1; thread < threads; ++thread) helpers.emplace_back(share, thread);
  share(0);
}

}  // namespace

std::vector<std::function<void()>> baselines(std::int64_t bytes, DType from, DType to, int threads,
                                             const cuda::Gpu* gpu) {
  if (gpu != nullptr) {
    // The driver cannot cast, so in place of a cast it copies what reads and writes as many bytes in all.
    const std::int64_t size = bytes / size_of(to) * (size_of(from) + size_of(to)) / 2;
    return {[gpu, source = gpu->allocate(size), target = gpu->allocate(size)] {
      gpu->copy(target.bytes.data(), source.bytes, nullptr);
      gpu->finish(nullptr);
    }};
  }
  const auto blocks = std::make_shared<const Blocks>(Blocks{bytes / size_of(to), from, to});
  // Pages that were never written are all the same page of zeros, which reads too fast.
  for (const Mapping* block : {&blocks->source, &blocks->target}) std::ranges::fill(block->bytes(), std::byte{0x3c});
  std::vector<std::function<void()>> ways;
  for (const Method method :
       {Method::cached_stores, Method::streaming_stores, Method::prefetching_and_streaming, Method::memcpy}) {
    if (method != Method::memcpy || from == to) ways.emplace_back([=] { copy_all(*blocks, method, threads); });
  }
  return ways;
}

}  // namespace reshard::cli
