#include "bench/baseline.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <thread>

#include "backends/devices/cpu/batch.h"
#include "interface/layout/geometry.h"

namespace reshard::cli {

Baseline::Baseline(std::int64_t bytes, DType from, DType to, int threads)
    : elements_(bytes / size_of(to)),
      from_(from),
      to_(to),
      threads_(threads),
      source_(Mapping::anonymous(elements_ * size_of(from))),
      target_(Mapping::anonymous(elements_ * size_of(to))) {
  // Pages that were never written are all the same page of zeros, which reads too fast.
  for (const Mapping* block : {&source_, &target_}) std::ranges::fill(block->bytes(), std::byte{0x3c});
}

std::vector<Baseline::Method> Baseline::methods() const {
  std::vector methods{Method::cached_stores, Method::streaming_stores, Method::prefetching_and_streaming};
  if (from_ == to_) methods.push_back(Method::memcpy);
  return methods;
}

void Baseline::run(Method method) const {
  const auto share = [&](int thread) {
    const Interval range = chunk({0, elements_}, threads_, thread);
    if (range.size() > 0) copy(method, range.begin, range.end);
  };
  std::vector<std::jthread> helpers;
  for (int thread = 1; thread < threads_; ++thread) helpers.emplace_back(share, thread);
  share(0);
}

void Baseline::copy(Method method, std::int64_t begin, std::int64_t end) const {
  constexpr std::int64_t kMaxColumns = std::int64_t{1} << 30;
  const auto from = [&](std::int64_t element) { return &source_.bytes()[element * size_of(from_)]; };
  const auto to = [&](std::int64_t element) { return &target_.bytes()[element * size_of(to_)]; };
  if (method == Method::memcpy) {
    std::memcpy(to(begin), from(begin), (end - begin) * size_of(to_));
    return;
  }
  Copy run{{.column_stride = size_of(from_), .buffer = 0, .dtype = from_},
           {.column_stride = size_of(to_), .buffer = 1, .dtype = to_}};
  for (; begin < end; begin += run.columns) {
    run.columns = static_cast<std::int32_t>(std::min(end - begin, kMaxColumns));
    if (method == Method::prefetching_and_streaming) {
      const std::array buffers{Location{from(begin)}, Location{to(begin)}};
      run_batch({.copies = {&run, 1}, .buffers = buffers, .bypass_cache = true}, {});
    } else {
      run_copy(run, from(begin), to(begin), method == Method::streaming_stores ? Stores::streaming : Stores::cached);
    }
  }
  flush_streaming_stores();
}

}  // namespace reshard::cli
