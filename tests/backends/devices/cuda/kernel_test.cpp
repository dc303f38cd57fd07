// The kernel against the CPU's kernels: the same tables must give the same bytes, and the same partial digests.

#include <algorithm>
#include <cstring>

#include "backends/devices/cpu/cpu_device.h"
#include "backends/devices/cuda/cuda_device.h"
#include "interface/support/deadline.h"
#include "support/catch.h"
#include "support/random.h"
#include "support/shards.h"
#include "tests/backends/devices/cuda/cluster.h"

namespace reshard::test {
namespace {

/// Copies from buffer 0 to buffer 1.
struct Trial {
  std::vector<Copy> copies;
  Bytes source;
  std::int64_t target_bytes = 0;
  std::int32_t partials = 0;
};

struct TrialResult {
  Bytes target;
  std::vector<PartialDigest> partials;
  std::string failure;

  explicit TrialResult(const Trial& trial) : target(trial.target_bytes + 1, std::byte{0xcc}) {
    for (std::int32_t number = 0; number < trial.partials; ++number)
      partials.push_back({0x9000000000000007U * (number + 1), {5, 6}, 7});
  }
};

void run_batch_on(Device& device, std::span<const Copy> copies, Memory from, Memory to,
                  std::span<PartialDigest> partials) {
  const std::array buffers{Location{from.data()}, Location{to.data()}};
  const std::array sizes{std::ssize(from), std::ssize(to)};
  device.bind({buffers, sizes, [](std::size_t) { return "a buffer"; }, nullptr, Deadline::max()});
  device.launch({.copies = copies, .buffers = buffers, .partials = partials}, 0);
  device.drain();
  if (const std::exception_ptr failure = device.take_failure()) std::rethrow_exception(failure);
}

/// Runs `trial` with each end on the GPU and in pageable memory. Returns the first difference from the CPU, or "same".
std::string compare_with_cpu(const cuda::Gpu& gpu, Trial trial, int ways = 4,
                             std::unique_ptr<Device> bouncing = std::make_unique<CpuDevice>(2)) {
  CpuDevice cpu(1);
  TrialResult wanted(trial);
  wanted.failure =
      message_of<OverflowError>([&] { run_batch_on(cpu, trial.copies, trial.source, wanted.target, wanted.partials); });

  cuda::CudaDevice device(gpu, {{trial.copies}, 2, wanted.partials.size()}, std::move(bouncing));
  for (int way = 0; way < ways; ++way) {
    TrialResult got(trial);
    const Allocation from = gpu.allocate(trial.source.size());
    const Allocation to = gpu.allocate(got.target.size());
    gpu.copy(from.bytes.data(), trial.source, nullptr);
    gpu.copy(to.bytes.data(), got.target, nullptr);
    got.failure = message_of<OverflowError>([&] {
      run_batch_on(device, trial.copies, (way & 1) != 0 ? Memory(trial.source) : from.bytes,
                   (way & 2) != 0 ? Memory(got.target) : to.bytes, got.partials);
    });
    if (got.failure != wanted.failure) return fmt::format("way {}: {}", way, got.failure);
    if ((way & 2) == 0) gpu.copy(got.target.data(), to.bytes, nullptr);
    gpu.finish(nullptr);
    if (got.target != wanted.target) {
      return fmt::format("way {}: byte {} differs", way,
                         std::ranges::mismatch(got.target, wanted.target).in1 - got.target.begin());
    }
    for (std::int32_t number = 0; number < trial.partials; ++number) {
      const PartialDigest& partial = got.partials[number];
      if (partial.digest == wanted.partials[number].digest && partial.elements == wanted.partials[number].elements)
        continue;
      return fmt::format("way {}: partial digest {} differs", way, number);
    }
  }
  return "same";
}

std::string on_a_gpu(const std::function<std::string(const cuda::Gpu&)>& body) {
  return run_on({{}}, [&](const Node& node) { return body(cuda::open_gpu(*node.options.device)); });
}

std::vector<std::pair<DType, DType>> type_pairs() {
  std::vector<std::pair<DType, DType>> pairs;
  for (int number = 0; number <= static_cast<int>(DType::c64); ++number)
    pairs.emplace_back(DType(number), DType(number));
  for (const DType from : {DType::f32, DType::bf16, DType::f16}) {
    for (const DType to : {DType::f32, DType::bf16, DType::f16}) {
      if (from != to) pairs.emplace_back(from, to);
    }
  }
  return pairs;
}

/// Noise with no NaN in any float of 16 or 32 bits, at any offset, since CPUs differ in what they cast one to.
Bytes finite_noise(Random& random, std::int64_t bytes) {
  Bytes noise(bytes);
  for (std::byte& byte : noise) {
    byte = static_cast<std::byte>(random.bits());
    if ((byte & std::byte{0x7c}) == std::byte{0x7c}) byte ^= std::byte{0x10};
  }
  return noise;
}

/// Lays one end of `copy` out from `used` on, and moves that past it.
void lay_out_end(Random& random, const Copy& copy, Copy::End& end, bool is_tidy, std::int64_t& used) {
  const std::int64_t size = size_of(end.dtype);
  end.offset = (used + 15) / 16 * 16 + (is_tidy ? 0 : random.pick<std::int64_t>({0, 1, size, 8}));
  end.column_stride = size * (is_tidy ? 1 : random.pick({1, 1, 2}));
  end.row_stride =
      is_tidy ? (copy.columns * size + 15) / 16 * 16 : (copy.columns + random.between(0, 2)) * end.column_stride;
  if (!is_tidy && end.buffer == 0 && random.one_in(4))
    std::tie(end.row_stride, end.column_stride) = std::pair(size, copy.rows * size);
  used = end.offset + (copy.rows - 1) * end.row_stride + (copy.columns - 1) * end.column_stride + size;
}

Trial random_trial(Random& random, int copies, int most_rows, int most_columns) {
  const std::vector<std::pair<DType, DType>> pairs = type_pairs();
  Trial trial;
  std::int64_t source_bytes = 1;
  for (int index = 0; index < copies; ++index) {
    const auto [from, to] = pairs[(index + random.between(0, 1)) % pairs.size()];
    Copy copy{{.buffer = 0, .dtype = from},
              {.buffer = 1, .dtype = to},
              random.between(1, most_rows),
              random.between(1, most_columns)};
    const bool is_tidy = !random.one_in(3);
    lay_out_end(random, copy, copy.from, is_tidy, source_bytes);
    lay_out_end(random, copy, copy.to, is_tidy, trial.target_bytes);
    // Padding is one run.
    if (copy.rows == 1 && copy.to.column_stride == size_of(to) && random.one_in(6))
      copy.from = {.buffer = Copy::kZeros, .dtype = to};
    if (!random.one_in(4)) {
      const std::int64_t step = is_tidy ? 16 : 1;
      copy.place = {(std::int64_t{1} << random.pick({20, 40})) + step * random.between(0, 200),
                    step * random.between(-50, 5000), is_tidy ? 1 : random.pick({1, 1, 77}), trial.partials,
                    random.pick({0, 0, 1})};
      // Neighbours may share a partial digest.
      if (trial.partials > 0 && random.one_in(3)) --copy.place.partial;
      trial.partials = std::max(trial.partials, copy.place.partial + (copy.rows - 1) * copy.place.partial_stride + 1);
      if (random.one_in(8)) copy.to.buffer = Copy::kNowhere;
    }
    trial.copies.push_back(copy);
  }
  trial.source = finite_noise(random, source_bytes);
  // The CPU would stop at an overflow, so what becomes fp16 is kept small.
  for (const Copy& copy : trial.copies) {
    for (std::int64_t at = 0;
         copy.from.buffer == 0 && copy.to.dtype == DType::f16 && at < std::int64_t{copy.rows} * copy.columns; ++at) {
      const Copy one = copy.some_rows(at / copy.columns, 1).some_columns(at % copy.columns, 1);
      trial.source[one.from.offset + size_of(one.from.dtype) - 1] &= std::byte{0xbf};
    }
  }
  return trial;
}

TEST_CASE("the kernel copies, casts and digests random tables as the CPU does") {
  // Many pieces to a tile, about one, and many tiles to a piece.
  const auto [copies, rows, columns] = GENERATE(table<int, int, int>({{1500, 2, 40}, {100, 20, 900}, {24, 2, 70000}}));
  CAPTURE(copies);
  CHECK(on_a_gpu([&, copies = copies, rows = rows, columns = columns](const cuda::Gpu& gpu) {
          Random random(copies);
          return compare_with_cpu(gpu, random_trial(random, copies, rows, columns));
        }) == "same");
}

/// Every value of a type of up to 16 bits; of fp32, every upper half with the lower halves on which rounding turns.
Bytes telling_values(DType dtype) {
  Bytes bytes;
  const auto append = [&](std::uint32_t half) { bytes.insert(bytes.end(), {std::byte(half), std::byte(half >> 8)}); };
  for (std::uint32_t high = 0; high < (size_of(dtype) == 1 ? 256 : 1 << 16); ++high) {
    if (dtype != DType::f32) append(high);
    for (const std::uint32_t low : {0x0000, 0x0fff, 0x1000, 0x3000, 0x7fff, 0x8000, 0x8001, 0xffff}) {
      if (dtype != DType::f32) break;
      append(low);
      append(high);
    }
  }
  return bytes;
}

/// When it narrows to fp16, as the kernel does.
bool cpu_keeps_nan_payloads() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx2");
#else
  return false;
#endif
}

TEST_CASE("the kernel rounds and widens every value as the CPU does, in vectors and one by one") {
  CHECK(on_a_gpu([](const cuda::Gpu& gpu) -> std::string {
          for (const auto& [from, to] : type_pairs()) {
            if (from == to && size_of(from) > 2) continue;
            Trial trial{{}, telling_values(from), 0, 2};
            const auto count = static_cast<std::int32_t>(std::ssize(trial.source) / size_of(from));
            if (from != to && to == DType::f16 && !cpu_keeps_nan_payloads()) continue;
            for (const std::int32_t skew : {0, 1}) {
              trial.copies = {{{0, 0, size_of(from), 0, from},
                               {skew * size_of(to), 0, size_of(to), 1, to},
                               1,
                               count,
                               {0, 0, 1, skew}}};
              trial.target_bytes = (count + skew) * size_of(to);
              const std::string outcome = compare_with_cpu(gpu, trial, 1);
              if (outcome != "same") return fmt::format("{} to {}: {}", to_string(from), to_string(to), outcome);
            }
          }
          return "same";
        }) == "same");
}

TEST_CASE("the kernel finds the one element that overflows, among infinities and NaNs") {
  CHECK(on_a_gpu([](const cuda::Gpu& gpu) -> std::string {
          using enum DType;
          // The last value that fits, the first that does not, and infinity.
          const std::vector<std::tuple<DType, DType, std::array<std::uint32_t, 3>>> casts{
              {f32, bf16, {0x7f7f7fff, 0xff7f8000, 0x7f800000}},
              {f32, f16, {0xc77fefff, 0x477ff000, 0xff800000}},
              {bf16, f16, {0x477f, 0xc780, 0x7f80}}};
          for (int seed = 0; seed < 24; ++seed) {
            const auto& [from, to, bits] = casts[seed % 3];
            const std::int64_t size = size_of(from);
            const std::int64_t skew = std::int64_t{2} * (seed / 3 % 2);
            const std::vector<Copy> copies{{{16, 416 * size, size, 0, from}, {skew, 816, 2, 1, to}, 3, 403}};
            Bytes source(16 + size * 3 * 416);
            const auto put = [&](int row, int column, std::uint32_t value) {
              const std::int64_t offset = 16 + (row * 416 + column) * size;
              std::memcpy(&source[offset], &value, size);
              return offset;
            };
            const int column = 17 * seed + 11;
            put(1, column - 1, bits[0]);
            put(1, column - 2, bits[2]);
            put(2, column, bits[2] + 1);
            const std::int64_t wanted = seed % 4 == 0 ? -1 : put(1, column, bits[1]);

            const Allocation on_gpu = gpu.allocate(source.size());
            const Allocation target = gpu.allocate(2500);
            gpu.copy(on_gpu.bytes.data(), source, nullptr);
            cuda::CudaDevice device(gpu, {{copies}, 2, 0}, std::make_unique<CpuDevice>(1));
            for (const Memory memory : {on_gpu.bytes, Memory(source)}) {
              std::int64_t found = -1;
              try {
                run_batch_on(device, copies, memory, target.bytes, {});
              } catch (const OverflowError& error) {
                if (error.where.buffer == 0 && error.where.to == copies[0].to.dtype) found = error.where.offset;
              }
              if (found != wanted) return fmt::format("seed {}: {}, and not {}", seed, found, wanted);
            }
          }
          return "found";
        }) == "found");
}

TEST_CASE("the kernel's division by multiplying is exact") {
  constexpr std::uint32_t kMost = std::numeric_limits<std::int32_t>::max();
  Random random(1);
  std::vector<std::uint32_t> divisors{kMost};
  for (int bits = 0; bits < 31; ++bits) {
    const std::uint32_t power = 1U << bits;
    divisors.insert(divisors.end(),
                    {power, power + 1, 2 * power - 1, power + static_cast<std::uint32_t>(random.bits() % power)});
  }
  for (const std::uint32_t divisor : divisors) {
    // The error is greatest just below the last multiple.
    const std::uint32_t last = kMost / divisor * divisor;
    for (const std::uint32_t number : {0U, divisor - 1, divisor, last - 1, last, kMost}) {
      REQUIRE(cuda::Divisor(divisor).divide(number) == number / divisor);
    }
  }
}

TEST_CASE("a piece that is larger than a bounce buffer is bounced in parts, by rows or within one") {
  CHECK(on_a_gpu([](const cuda::Gpu& gpu) {
          constexpr std::int64_t kLong = 600001;
          Random random(1);
          const Trial trial{
              {{{0, 4 * kLong, 4, 0, DType::i32}, {0, 4 * kLong, 4, 1, DType::i32}, 1, kLong, {0, kLong, 1, 0}},
               {{0, 4000, 2, 0, DType::bf16}, {4 * kLong + 12, 4096, 4, 1, DType::f32}, 600, 1000, {0, 1000, 1, 1}}},
              finite_noise(random, std::int64_t{4} * kLong),
              4 * kLong + 12 + std::int64_t{600} * 4096,
              2};
          return compare_with_cpu(gpu, trial);
        }) == "same");
}

/// Runs a batch only when it has long been asked after.
class LateCpu final : public Device {
 public:
  [[nodiscard]] int lanes() const override { return 1; }
  void launch(const Batch& batch, int event) override { waiting_[event] = {batch, 20}; }
  bool help() override { return true; }
  void drain() noexcept override {}
  [[nodiscard]] std::exception_ptr take_failure() noexcept override { return cpu_.take_failure(); }
  [[nodiscard]] Memory open_workspace(std::int64_t bytes, std::span<const ComputedBuffer> computed) override {
    return cpu_.open_workspace(bytes, computed);
  }
  void find_maxima(std::span<const Location> buffers) override { cpu_.find_maxima(buffers); }

  [[nodiscard]] bool finished(int event) override {
    auto& [batch, polls] = waiting_[event];
    if (polls > 0 && --polls == 0) {
      cpu_.launch(batch, event);
      cpu_.drain();
    }
    return polls == 0;
  }

 private:
  CpuDevice cpu_{1};
  std::array<std::pair<Batch, int>, kEvents> waiting_{};
};

TEST_CASE("a bounce buffer waits for a CPU that is late") {
  CHECK(on_a_gpu([](const cuda::Gpu& gpu) {
          Random random(1);
          return compare_with_cpu(gpu, random_trial(random, 20, 2, 40), 4, std::make_unique<LateCpu>());
        }) == "same");
}

TEST_CASE("the kernel reaches offsets and strides beyond 4 GiB") {
  CHECK(on_a_gpu([](const cuda::Gpu& gpu) -> std::string {
          constexpr std::int64_t kFar = (std::int64_t{1} << 32) + 64;
          constexpr std::int64_t kBytes = 1000;
          Random random(1);
          const Bytes noise = finite_noise(random, std::int64_t{2} * kBytes);
          const Allocation near = gpu.allocate(4 * kBytes);
          const Allocation far = gpu.allocate(kFar + 4096);
          gpu.copy(near.bytes.data(), noise, nullptr);
          // Out with a long stride, in vectors; and back from a long offset, one by one.
          const std::vector<Copy> out{{{0, 1008, 1, 0}, {0, kFar, 1, 1}, 2, 992}};
          const std::vector<Copy> back{{{kFar + 1, 0, 1, 1}, {2 * kBytes, 0, 1, 0}, 1, 991}};
          cuda::CudaDevice device(gpu, {{out, back}, 2, 0}, std::make_unique<CpuDevice>(1));
          for (const std::vector<Copy>* copies : {&out, &back})
            run_batch_on(device, *copies, near.bytes, far.bytes, {});
          Bytes got(991);
          gpu.copy(got.data(), near.bytes.subspan(2 * kBytes, got.size()), nullptr);
          gpu.finish(nullptr);
          return std::equal(got.begin(), got.end(), noise.begin() + 1009) ? "same" : "different";
        }) == "same");
}

}  // namespace
}  // namespace reshard::test
