// Updates that dequantise, merge LoRA or quantise weights that are on a GPU.

#include <bit>
#include <cmath>
#include <cstring>

#include <fmt/format.h>

#include "support/catch.h"
#include "support/job.h"
#include "support/layouts.h"
#include "support/random_layouts.h"
#include "support/transformed.h"
#include "tests/backends/devices/cuda/gpu_fixture.h"

namespace reshard::test {
namespace {

void give(
    GpuFixture& fixture, const Transformed& reference, const std::function<void()>& spoil = [] {}) {
  fixture.settle();
  reference.train(fixture.fixture);
  spoil();
  fixture.upload(reference.version());
}

std::string transform_on_gpu(GpuFixture& fixture, Connection& connection, const Transformed& reference) {
  give(fixture, reference);
  connection.update(reference.version());
  fixture.fetch();
  return reference.verdict(fixture.fixture);
}

Tensor adapted_matrix() { return {"w", {200, 272}}; }

/// Its blocks straddle two ranks, and so does the adapter.
Side adapted_trainer(DType dtype = DType::f32, std::int64_t rank = 3) {
  Ranks ranks{{rows_of(adapted_matrix(), {0, 100}, dtype)}, {rows_of(adapted_matrix(), {100, 200}, dtype)}};
  if (dtype == DType::f8_e4m3) ranks[0].push_back(all_of({"w_scale_inv", {2, 3}}));
  if (rank == 0) return Side(ranks);
  ranks[0].push_back(all_of({"w.lora_A", {rank, 272}}));
  ranks[1].insert(ranks[1].end(), {all_of({"w.lora_B", {200, rank}}), all_of({"w.lora_scale", {}})});
  return Side(ranks);
}

Side engine_in(DType dtype) {
  Ranks ranks{{all_of(adapted_matrix(), dtype)}};
  if (dtype == DType::f8_e4m3) ranks[0].push_back(all_of({"w_scale_inv", {2, 3}}));
  return Side(ranks);
}

void check_random_transforms(const NodeSpecs& node_specs) {
  CHECK(run_on(node_specs, [&](const Node& node) -> std::string {
          for (int round = 0; round < 5; ++round) {
            const int seed = round * 10 + static_cast<int>(node_specs.size());
            Random random(seed);
            const Pairing pairing = random_transformed_pairing(random, node.group.processes());
            Options options = node.options;
            options.bucket_bytes = random.pick<std::optional<std::int64_t>>({1000, 4096, std::nullopt});
            options.keep_device_memory = !random.one_in(4);
            options.compare_replicas = random.one_in(3);
            options.delta = random.one_in(3);
            options.power_of_two_scales = random.one_in(3);
            if (random.one_in(2)) options.frozen = {"m1"};
            GpuFixture fixture(pairing.source, pairing.target, node,
                               random.pick({GpuFixture::Places::device, GpuFixture::Places::anywhere}));
            Connection connection = fixture.fixture.connect(options);
            for (const Version version : {kNearlySettled, kNearlySettled + 1}) {
              const Transformed reference(pairing.source, pairing.target, version, options.power_of_two_scales);
              std::string verdict = transform_on_gpu(fixture, connection, reference);
              if (verdict == "right" && version > kNearlySettled && !options.frozen.empty()) {
                connection.update(version);
                fixture.fetch();
                verdict = reference.verdict(fixture.fixture);
              }
              if (verdict != "right") return fmt::format("seed {}: {}", seed, verdict);
            }
          }
          return "right";
        }) == "right");
}

TEST_CASE("random layouts are transformed from buffers that are anywhere") {
  SECTION("in one process") { check_random_transforms({{}}); }
  SECTION("by IPC") { check_random_transforms({{0, 0}, {0, 1}}); }
  SECTION("with processes that have no GPU") { check_random_transforms({{0, 0}, {0, {}}, {1, {}}}); }
}

TEST_CASE("random layouts are transformed, and passed on from host to host", "[nccl]") {
  check_random_transforms({{0, 0}, {1, 1}, {2, 2}, {2, {}}});
}

/// Values of every size that a block can tell apart, whose products and sums all need rounding.
void fill_inexactly(Fixture& fixture) {
  Random random(1);
  for (TestSource& source : fixture.sources) {
    for (std::size_t index = 0; index < source.shards.buffers().size(); ++index) {
      const DType dtype = source.shards.buffers()[index].dtype;
      const std::int64_t size = size_of(dtype);
      for (Memory left = source.shards.memory(index); !left.empty(); left = left.subspan(size)) {
        const float value =
            std::ldexp(static_cast<float>(random.between(-9'999'999, 9'999'999)), random.between(-44, -22));
        std::uint32_t bits = std::bit_cast<std::uint32_t>(value) >> (32 - 8 * size);
        if (size == 1 || dtype == DType::f16) bits = static_cast<std::uint32_t>(random.bits()) & 0xbfbf;
        std::memcpy(left.data(), &bits, size);
      }
    }
  }
}

TEST_CASE("the GPU transforms weights to the bytes and the digest that the CPU does") {
  using enum DType;
  const auto [from, rank, to] = GENERATE(table<DType, int, DType>({{bf16, 0, f8_e4m3},
                                                                   {f32, 0, f8_e4m3},
                                                                   {f16, 5, f8_e4m3},
                                                                   {f8_e4m3, 5, f8_e4m3},
                                                                   {f8_e4m3, 0, bf16},
                                                                   {f8_e4m3, 0, f16},
                                                                   {bf16, 5, bf16},
                                                                   {f32, 5, f32}}));
  INFO(to_string(from) << " with rank " << rank << " to " << to_string(to));
  const Side trainer = adapted_trainer(from, rank);
  const Side engine = engine_in(to);
  CHECK(run_on({{}}, [&](const Node& node) -> std::string {
          Fixture on_cpu(trainer, engine);
          on_cpu.train(1);
          fill_inexactly(on_cpu);
          const std::optional<Digest> digest = on_cpu.connect({.threads = 1}).update(1).digest;
          GpuFixture fixture(trainer, engine, node);
          Connection connection = fixture.fixture.connect(node.options);
          // The buffers are aligned in the first, and not in the second.
          for (const Version version : {1, 2}) {
            fixture.fixture.train(version);
            fill_inexactly(fixture.fixture);
            fixture.upload(version);
            if (connection.update(version).digest != digest) return "another digest";
            fixture.fetch();
            for (std::size_t index = 0; index < engine.ranks[0].size(); ++index) {
              if (!std::ranges::equal(fixture.fixture.sinks[0].shards.memory(index),
                                      on_cpu.sinks[0].shards.memory(index)))
                return "other bytes";
            }
          }
          return "same";
        }) == "same");
}

TEST_CASE("a value on a GPU that cannot be quantised fails the update everywhere, before a byte is written") {
  const Side trainer = adapted_trainer();
  const Side engine = engine_in(DType::f8_e4m3);
  const Transformed reference(trainer, engine, 1);
  // The last is finite, until it is rounded to bf16.
  const std::uint32_t bits = GENERATE(0xffc00001U, 0xff800000U, 0x7f7fffffU);
  CHECK_THAT(run_on({{}, {}},
                    [&](const Node& node) {
                      GpuFixture fixture(trainer, engine, node);
                      Connection connection = fixture.fixture.connect(node.options);
                      give(fixture, reference, [&] {
                        const Memory weights = fixture.fixture.sources.front().shards.memory(0);
                        if (node.number == 1) std::memcpy(weights.last(sizeof(bits)).data(), &bits, sizeof(bits));
                      });
                      const std::string failure =
                          outcome_of([&] { return std::to_string(connection.update(1).threads); });
                      fixture.fetch();
                      const bool untouched = fixture.fixture.untouched();
                      return fmt::format("{}; untouched: {}; then {}", failure, untouched,
                                         transform_on_gpu(fixture, connection, reference));
                    }),
             mentions(fmt::format("w cannot be quantised: it has {} within [128:200, 256:272]; "
                                  "untouched: true; then right",
                                  bits == 0xffc00001U ? "a NaN" : "an infinity")) &&
                 !mentions(" | "));
}

TEST_CASE("a value that is made on a GPU overflows only if all that it is made from is finite") {
  CHECK(
      run_on({{}}, [&](const Node& node) -> std::string {
        const Side trainer = adapted_trainer(DType::f32, 1);
        for (const DType to : {DType::f16, DType::bf16, DType::f32}) {
          // Rows of 136 elements are made in vectors, and those of 3 and 133 one by one.
          const Buffer left = Buffer::holding(adapted_matrix(), {{0, 200}, {0, 136}}, to);
          const Side engine(Ranks{{left},
                                  {Buffer::holding(adapted_matrix(), {{0, 200}, {136, 139}}, to)},
                                  {Buffer::holding(adapted_matrix(), {{0, 200}, {139, 272}}, to)}});
          const Transformed reference(trainer, engine, 1);
          GpuFixture fixture(trainer, engine, node);
          Connection connection = fixture.fixture.connect(node.options);
          for (const auto& trial : {std::pair(1e5F, 13), {1e5F, 150}, {3e38F, 13}, {3e38F, 150}, {HUGE_VALF, 13}}) {
            const float factor = trial.first;
            const std::int64_t column = trial.second;
            give(fixture, reference, [&] {
              const auto put = [&](int rank, int buffer, std::int64_t element, float value) {
                const Memory memory = fixture.fixture.sources[rank].shards.memory(buffer);
                std::ranges::fill(memory, std::byte{0});
                std::memcpy(&memory[element * sizeof(value)], &value, sizeof(value));
              };
              put(0, 1, column, factor);
              put(1, 1, 120, 2);
              put(1, 2, 0, 1);
            });
            const std::string seen = outcome_of([&] { return connection.update(1), "committed"; });
            const bool overflows = factor == 3e38F || (factor == 1e5F && to == DType::f16);
            if (seen.starts_with(overflows ? fmt::format("InputError: w[120, {}] is too large", column) : "committed"))
              continue;
            return fmt::format("{} in column {}, to {}: {}", factor, column, to_string(to), seen);
          }
        }
        return "right";
      }) == "right");
}

TEST_CASE("weights that are on another GPU, or asleep, are refused before they are transformed", "[simulated]") {
  const bool asleep = GENERATE(false, true);
  CHECK_THAT(
      run_on({{}},
             [&](const Node& node) {
               GpuFixture fixture(adapted_trainer(DType::bf16, 0), engine_in(DType::f8_e4m3), node);
               Connection connection = fixture.fixture.connect(node.options);
               fixture.train(1);
               const Allocation weights =
                   cuda::open_gpu(asleep ? 0 : 1).allocate(fixture.fixture.sources[1].shards.memory(0).size());
               fixture.fixture.sources[1].rebind(0, weights.bytes);
               if (asleep) simulator_unmap(weights.bytes.data());
               return std::to_string(connection.update(1).threads);
             }),
      mentions("InputError: ") && mentions("source rank 1") &&
          mentions(asleep ? "w has no memory behind its address" : "w is on GPU 1, but the connection is on GPU 0"));
}

TEST_CASE("transforming never waits for the whole device, allocates nothing, and reports its memory", "[simulated]") {
  const Side trainer = adapted_trainer();
  const Side engine = engine_in(DType::f8_e4m3);
  const Transformed reference(trainer, engine, 1);
  CHECK(run_on({{}, {}}, [&](const Node& node) {
          GpuFixture fixture(trainer, engine, node);
          give(fixture, reference);
          const std::int64_t weights = simulator_count("device bytes");
          Options options = node.options;
          options.bucket_bytes.reset();
          Connection connection = fixture.fixture.connect(options);
          connection.update(1);
          const auto counts = [] { return std::array{simulator_count("device waits"), own_allocations()}; };
          const auto before = counts();
          const std::int64_t reported = connection.update(1).device_bytes;
          const auto after = counts();
          return fmt::format("{} waits, {} allocations, {} bytes unreported", after[0] - before[0],
                             after[1] - before[1], simulator_count("device bytes") - weights - reported);
        }) == "0 waits, 0 allocations, 0 bytes unreported");
}

TEST_CASE("factors that the GPU may not hold are read from pinned memory") {
  constexpr std::int64_t kCap = 2 << 20;
  const Tensor matrix{"w", {1, 1 << 16}};
  const Side trainer(Ranks{{all_of(matrix), all_of({"w.lora_A", {9, 1 << 16}}), all_of({"w.lora_B", {1, 9}}),
                            all_of({"w.lora_scale", {}})}});
  const Side engine(Ranks{{all_of(matrix)}});
  const Transformed reference(trainer, engine, 1);
  for (const std::int64_t cap : {kCap, 2 * kCap}) {
    CHECK(run_on({{}}, [&](const Node& node) {
            GpuFixture fixture(trainer, engine, node);
            Options options = node.options;
            options.device_bytes = cap;
            Connection connection = fixture.fixture.connect(options);
            give(fixture, reference);
            const std::int64_t bytes = connection.update(1).device_bytes;
            fixture.fetch();
            return fmt::format("{}, with {} MiB", reference.verdict(fixture.fixture), bytes >> 20);
          }) == (cap == kCap ? "right, with 0 MiB" : "right, with 2 MiB"));
  }
}

TEST_CASE("frozen matrices are left out beside an adapted one, however buckets travel", "[simulated]") {
  // By CUDA IPC, through the host, by NCCL, and by a neighbour's NCCL.
  const NodeSpecs node_specs =
      GENERATE(NodeSpecs{{}, {}, {}, {}}, NodeSpecs{{}, {}, {0, {}}, {1, {}}}, NodeSpecs{{}, {}, {1, 1}, {2, 2}},
               NodeSpecs{{0, 0, "one queue"}, {1, 1, "one queue"}, {1, 1}, {0, 0}});
  const Tensor frozen{"frozen", {300, 100}};
  const Buffer adapted = all_of({"w", {16, 64}});
  const Side trainer(Ranks{{rows_of(frozen, {0, 140}), adapted, all_of({"w.lora_A", {1, 64}})},
                           {rows_of(frozen, {140, 300}), all_of({"w.lora_B", {16, 1}}), all_of({"w.lora_scale", {}})}});
  const Side engine =
      Side(Ranks(2, {all_of(frozen, DType::f8_e4m3), all_of({"frozen_scale_inv", {3, 1}}), adapted})).on({2, 3});
  const Transformed reference(trainer, engine, 1);
  CHECK(run_on(node_specs, [&](const Node& node) {
          GpuFixture fixture(trainer, engine, node);
          Options options = node.options;
          options.frozen = {"frozen"};
          Connection connection = fixture.fixture.connect(options);
          const auto waits = [&] { return fixture.gpu == nullptr ? 0 : simulator_count("device waits"); };
          std::string story;
          for (const bool has_lost_them : {true, false, false, true}) {
            if (has_lost_them) give(fixture, reference);
            const std::int64_t before = waits();
            const Report report = connection.update(1);
            if (waits() != before) story += "it waited; ";
            fixture.fetch();
            story += fmt::format("{} {}; ", report.bytes_sent + report.bytes_received < 14'000 ? "some" : "all",
                                 reference.verdict(fixture.fixture));
          }
          return story;
        }) == "all right; some right; some right; all right; ");
}

TEST_CASE("transformed weights are right whatever kind of work runs last", "[simulated]") {
  const Side trainer = adapted_trainer(DType::bf16, 0);
  const Side engine = engine_in(DType::f8_e4m3);
  const Transformed reference(trainer, engine, 1);
  const Transformed next(trainer, engine, 2);
  const std::string fault = GENERATE("slow caller", "slow upload", "slow reshard_amax", "slow reshard_make");
  CAPTURE(fault);
  CHECK(run_on({{0, 0, fault}}, [&](const Node& node) {
          GpuFixture fixture(trainer, engine, node);
          Options options = node.options;
          options.digest = false;
          Connection connection = fixture.fixture.connect(options);
          const std::string first = transform_on_gpu(fixture, connection, reference);
          // With no partial digests and no new addresses, no other upload holds the kernels back.
          Fixture stepped(trainer, engine);
          next.train(stepped);
          for (TestSource& source : fixture.fixture.sources) {
            auto* weights = const_cast<std::byte*>(source.acquire(2).front().data());
            fixture.gpu->copy(weights, stepped.sources[source.rank()].shards.memory(0), fixture.stream);
            source.release();
          }
          connection.update(2);
          fixture.fetch();
          return first + ", " + next.verdict(fixture.fixture);
        }) == "right, right");
}

}  // namespace
}  // namespace reshard::test
