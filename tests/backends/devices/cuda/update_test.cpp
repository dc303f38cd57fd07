// Updates that succeed, by every way that buckets can take.

#include <cstring>

#include <fmt/format.h>

#include <reshard/staged.h>

#include "interface/support/deadline.h"
#include "support/catch.h"
#include "support/fake_network.h"
#include "support/job.h"
#include "support/layouts.h"
#include "support/random_layouts.h"
#include "tests/backends/devices/cuda/gpu_fixture.h"

namespace reshard::test {
namespace {

void check_random_layouts(const NodeSpecs& arranged, TransportChoice transport = TransportChoice::automatic) {
  // The second time, work on one stream can block all later work, so a wrong order is a deadlock.
  for (const bool one_queue : {false, true}) {
    NodeSpecs node_specs = arranged;
    for (NodeSpec& node_spec : node_specs) node_spec.faults = one_queue ? "one queue" : "";
    CHECK(run_on(node_specs, [&](const Node& node) -> std::string {
            for (int round = 0; round < (is_simulated() ? 8 : 2); ++round) {
              const int seed = (round * 10 + static_cast<int>(node_specs.size())) * 2 + (one_queue ? 1 : 0);
              Random random(seed);
              const Pairing pairing = random_pairing(random, node.group.processes());
              Options options = node.options;
              options.transport = transport;
              options.bucket_bytes = random.pick<std::optional<std::int64_t>>({100, 256, 4096, std::nullopt});
              options.group_bytes = random.pick({1, 3000, 1 << 20});
              options.only = pairing.only;
              options.keep_device_memory = !random.one_in(4);
              options.compare_replicas = random.one_in(4);
              options.delta = transport != TransportChoice::nccl && random.one_in(5);
              options.threads = 1 + node.number % 2;
              const std::string outcome =
                  gpu_sync(pairing.source, pairing.target, node, options,
                           random.pick({GpuFixture::Places::device, GpuFixture::Places::anywhere}));
              // Only NCCL may be passed by: a process with no GPU of its own to join on does without.
              if (!outcome.starts_with("right") || outcome.find("CUDA IPC") != std::string::npos)
                return fmt::format("seed {}: {}", seed, outcome);
            }
            return "right";
          }) == "right");
  }
}

TEST_CASE("random layouts arrive, from and to buffers that are anywhere") {
  SECTION("in one process") { check_random_layouts({{}}); }
  SECTION("by IPC, on one GPU and between two") { check_random_layouts({{0, 0}, {0, 0}, {0, 1}}); }
  SECTION("with a process that has no GPU, on each host") { check_random_layouts({{0, 0}, {0, {}}, {1, {}}}); }
  SECTION("by the group's own transport") { check_random_layouts({{0, 0}, {0, 1}}, TransportChoice::network); }
}

TEST_CASE("random layouts arrive by NCCL", "[nccl]") {
  SECTION("on one host") { check_random_layouts({{0, 0}, {0, 1}, {0, 2}}, TransportChoice::nccl); }
  SECTION("through hosts that pass buckets on") { check_random_layouts({{0, 0}, {1, 1}, {2, 2}, {2, {}}}); }
  SECTION("and by every other way at once") { check_random_layouts({{0, 0}, {0, 1}, {1, 2}, {1, 2}, {1, {}}}); }
}

/// Trainers and engines that share their GPUs, on two hosts and then on three.
NodeSpecs colocated_nodes(int hosts, const std::string& faults) {
  NodeSpecs node_specs;
  for (int host = 0; host < hosts; ++host) node_specs.insert(node_specs.end(), 2, {host, host, faults});
  return node_specs;
}

TEST_CASE("an engine that shares its GPU with a trainer gets its buckets through that trainer's NCCL", "[nccl]") {
  const int hosts = GENERATE(2, 3);
  const std::string faults = GENERATE("", "one queue");
  const Side trainer = small_trainer(fmt::format("fsdp2:shard={}", hosts)).on({0, 2, 4});
  const Side engine = (hosts == 2 ? small_engine() : small_engine("fsdp2:shard=1,replicate=3")).on({1, 3, 5});
  // With no warning, nothing went through host memory.
  CHECK(run_on(colocated_nodes(hosts, faults),
               [&](const Node& node) { return gpu_sync(trainer, engine, node, node.options); }) == "right");
}

TEST_CASE("where GPUs are shared, a bucket still enters each host once", "[nccl]") {
  const std::string faults = GENERATE("", "one queue");
  const Delivery delivery = GENERATE(Delivery::shards, Delivery::tensors);
  const Tensor tensor{"a", {96, 100}};
  const Side trainer(Ranks{{rows_of(tensor, {0, 32})}, {rows_of(tensor, {32, 64})}, {rows_of(tensor, {64, 96})}});
  const Side engine(Ranks(3, {all_of(tensor, DType::f32, delivery)}));
  NodeSpecs node_specs = colocated_nodes(3, faults);
  node_specs[4].host = node_specs[5].host = 1;
  const std::vector<std::string> sent = run_each_on(node_specs, [&](const Node& node) {
    GpuFixture fixture(trainer.on({0, 2, 4}), engine.on({1, 3, 5}), node);
    Connection connection = fixture.fixture.connect(node.options);
    fixture.train(1);
    const std::int64_t thirds = connection.update(1).bytes_sent / (std::int64_t{32} * 100 * 4);
    return fmt::format("{} {}{}", fixture.verdict(1), thirds, fmt::join(connection.warnings(), ""));
  });
  // Host 1 has two engines, and the first hands host 0's third to the second.
  CHECK(sent == Names{"right 2", "right 0", "right 3", "right 1", "right 3", "right 0"});
}

TEST_CASE("an update on a GPU has the CPU's digest, and its audit finds a changed byte") {
  const Side trainer = small_trainer();
  const Side engine = small_engine();
  Fixture reference(trainer, engine);
  reference.train(1);
  const Digest wanted = reference.connect({.threads = 1}).update(1).digest.value();
  CHECK_THAT(run_on({{}},
                    [&](const Node& node) -> std::string {
                      GpuFixture fixture(trainer, engine, node);
                      Connection connection = fixture.fixture.connect(node.options);
                      fixture.train(1);
                      if (connection.update(1).digest != wanted) return "another digest";
                      if (connection.audit().bytes == 0) return "nothing was audited";
                      const Memory weights = fixture.fixture.sinks.back().begin(1).front();
                      const std::array<std::byte, 2> nan{std::byte{0xff}, std::byte{0xff}};
                      fixture.gpu->copy(weights.data(), nan, nullptr);
                      return fmt::format("{} bytes are as they were", connection.audit().bytes);
                    }),
             mentions("has changed in") && mentions("target rank 1"));
}

TEST_CASE("an update is ordered after a stream of the caller's own") {
  CHECK(run_on({{}, {}}, [&](const Node& node) {
          const cuda::OwnedStream stream = cuda::open_gpu(*node.options.device).make_stream();
          GpuFixture fixture(small_trainer(), small_loader(), node);
          fixture.stream = stream.get();
          Options options = node.options;
          options.group_bytes = 2000;
          Connection connection = fixture.fixture.connect(options);
          return fixture.update(connection, 1);
        }) == "right");
}

/// Passes all on to a TestSink, and notes where its groups were.
class PickySink final : public Sink {
 public:
  PickySink(TestSink& sink, bool on_device, std::function<Allocation(std::size_t)> allocate)
      : sink_(sink), on_device_(on_device), allocate_(std::move(allocate)) {}

  [[nodiscard]] const Layout& layout() const override { return sink_.layout(); }
  [[nodiscard]] int rank() const override { return sink_.rank(); }
  [[nodiscard]] std::span<const Memory> begin(Version version) override { return sink_.begin(version); }
  [[nodiscard]] bool takes_on_device() const override { return on_device_; }
  [[nodiscard]] Memory lend_for_groups(std::int64_t bytes) override { return (lent_ = allocate_(bytes)).bytes; }
  void commit(Version version) override { sink_.commit(version); }
  void abort(Aftermath aftermath) noexcept override { sink_.abort(aftermath); }

  void take(const TensorGroup& group) override {
    where = fmt::format("{}, {}", group.is_on_device ? "on the GPU" : "on the host",
                        group.flat.data() == lent_.bytes.data() ? "lent" : "its own");
    sink_.take(group);
  }

  std::string where;

 private:
  TestSink& sink_;
  bool on_device_;
  std::function<Allocation(std::size_t)> allocate_;
  Allocation lent_;
};

TEST_CASE("groups are assembled on the GPU for a sink that can take them there, or wherever it lends memory") {
  const auto where = [](bool on_device, Allocation (cuda::Gpu::*allocate)(std::size_t) const) {
    return run_on({{}}, [&](const Node& node) {
      GpuFixture fixture(small_trainer(), small_loader(), node);
      PickySink sink(fixture.fixture.sinks.front(), on_device, [&](std::size_t bytes) {
        return allocate == nullptr ? Allocation() : (fixture.gpu->*allocate)(bytes);
      });
      Options options = node.options;
      options.group_bytes = 2000;
      Connection connection(node.group, fixture.fixture.source_list(), {&sink}, options);
      const std::string verdict = fixture.update(connection, 1);
      return verdict + ": " + sink.where;
    });
  };
  CHECK(where(true, nullptr) == "right: on the GPU, its own");
  CHECK(where(false, nullptr) == "right: on the host, its own");
  CHECK(where(true, &cuda::Gpu::allocate) == "right: on the GPU, lent");
  CHECK(where(true, &cuda::Gpu::allocate_pinned) == "right: on the host, lent");
}

TEST_CASE("a staged update is swapped in from the host") {
  const Side engine = GENERATE(small_engine("vllm"), small_loader());
  CHECK(run_on({{}}, [&](const Node& node) {
          GpuFixture fixture(small_trainer(), engine, node);
          StagedSink staged(fixture.fixture.sinks.front(), node.options);
          Connection connection(node.group, fixture.fixture.source_list(), {&staged}, node.options);
          fixture.train(1);
          connection.update(1);
          staged.swap();
          return fixture.verdict(1);
        }) == "right");
}

TEST_CASE("with deltas a swap writes only what differs, unless the weights on the GPU have changed meanwhile") {
  const bool overwrites = GENERATE(false, true);
  CHECK(run_on({{}}, [&](const Node& node) {
          const Side side(Ranks{{all_of({"large", {1000, 500}}, DType::bf16), all_of({"odd", {7}}, DType::u8)}});
          Options options = node.options;
          options.delta = true;
          Fixture fixture(side, side);
          fixture.train(kNearlySettled + 1);
          TestSink& sink = fixture.sinks.front();
          const cuda::Gpu& gpu = cuda::open_gpu(options.device.value());
          const std::array live{gpu.allocate(sink.shards.memory(0).size()), gpu.allocate(7)};
          const auto upload = [&](Version version, std::byte flipped) {
            sink.shards.write_weights(version);
            sink.shards.memory(0).back() ^= flipped;
            for (const int index : {0, 1}) gpu.copy(live[index].bytes.data(), sink.shards.memory(index), nullptr);
            gpu.finish(nullptr);
          };
          for (const int index : {0, 1}) sink.rebind(index, live[index].bytes);
          upload(kNearlySettled, {});
          sink.commit(kNearlySettled);

          StagedSink staged(sink, options);
          Connection(node.group, fixture.source_list(), {&staged}, options).update(kNearlySettled + 1);
          // If it is not mended, it was not written.
          upload(overwrites ? 1 : kNearlySettled, std::byte{1});
          staged.swap();
          for (const int index : {0, 1}) gpu.copy(sink.shards.memory(index).data(), live[index].bytes, nullptr);
          gpu.finish(nullptr);
          if (!overwrites) sink.shards.memory(0).back() ^= std::byte{1};
          return fixture.verdict(kNearlySettled + 1);
        }) == "right");
}

TEST_CASE("two ends in one process pass pointers, which CUDA IPC would refuse") {
  CHECK(run_on({{}}, [&](const Node& node) {
          const std::vector<ProcessGroup> groups = fake_groups(2, {});
          std::array<std::string, 2> outcomes;
          const auto end = [&](int number) {
            Node own = node;
            own.group = groups[number];
            outcomes[number] = outcome_of([&] { return gpu_sync(small_trainer(), small_engine(), own, own.options); });
          };
          std::thread other(end, 1);
          end(0);
          other.join();
          return outcomes[0] + outcomes[1];
        }) == "rightright");
}

TEST_CASE("100 updates on one GPU open the ring once and take no more memory, unless it is freed between them") {
  const bool keep = GENERATE(true, false);
  const Tensor tensor{"w", {64, 64}};
  const Side trainer = Side(Ranks{{all_of(tensor)}}).on({0});
  const Side engine = Side(Ranks{{all_of(tensor, DType::bf16)}}).on({1});
  const std::vector<std::string> outcomes = run_each_on({{}, {}}, [&](const Node& node) {
    GpuFixture fixture(trainer, engine, node);
    Options options = node.options;
    options.keep_device_memory = keep;
    Connection connection = fixture.fixture.connect(options);
    fixture.train(1);
    connection.update(1);
    const std::int64_t before = fixture.gpu->memory_calls().allocations;
    for (int update = 1; update < 100; ++update) connection.update(1);
    const cuda::MemoryCalls calls = fixture.gpu->memory_calls();
    return fmt::format("{}, {} opens, {} allocations", fixture.verdict(1), calls.imports, calls.allocations - before);
  });
  CHECK(outcomes == (keep ? Names{"right, 0 opens, 0 allocations", "right, 1 opens, 0 allocations"}
                          : Names{"right, 0 opens, 99 allocations", "right, 101 opens, 0 allocations"}));
}

TEST_CASE("100 updates open each peer's ring once, never wait for the whole device, and allocate nothing",
          "[simulated]") {
  const Tensor tensor{"w", {64, 64}};
  const Side trainer(Ranks{{rows_of(tensor, {0, 20})}, {rows_of(tensor, {20, 40})}, {rows_of(tensor, {40, 64})}});
  const Side engine(Ranks(3, {all_of(tensor, DType::bf16)}));
  const std::vector<std::string> outcomes = run_each_on({{0, 0}, {0, 1}, {1, 2}}, [&](const Node& node) -> std::string {
    GpuFixture fixture(trainer, engine, node,
                       node.number == 0 ? GpuFixture::Places::pageable : GpuFixture::Places::device);
    Connection connection = fixture.fixture.connect(node.options);
    fixture.train(1);
    connection.update(1);
    const auto counts = [] {
      return std::array{simulator_count("device waits"), simulator_count("device bytes"),
                        simulator_count("pinned bytes"), own_allocations()};
    };
    const auto before = counts();
    for (int update = 0; update < 100; ++update) connection.update(1);
    if (const auto after = counts(); after != before)
      return fmt::format("{} became {}", fmt::join(before, " "), fmt::join(after, " "));
    return fmt::format("{}, {} opens, {} NCCL", fixture.verdict(1), simulator_count("ipc opens"),
                       simulator_count("nccl groups") > 100 ? "with" : "no");
  });
  CHECK(outcomes == std::vector<std::string>{"right, 1 opens, with NCCL", "right, 1 opens, with NCCL",
                                             "right, 0 opens, with NCCL"});
}

TEST_CASE("a bucket is one launch, whatever the number of its tensors", "[simulated]") {
  CHECK(run_on({{}, {}}, [&](const Node& node) {
          GpuFixture fixture(small_trainer().on({0}), small_engine("hf").on({1}), node);
          Options options = node.options;
          options.bucket_bytes.reset();
          Connection connection = fixture.fixture.connect(options);
          const std::string verdict = fixture.update(connection, 1);
          return fmt::format("{}, in {} launch", verdict, simulator_count("launches"));
        }) == "right, in 1 launch");
}

TEST_CASE("the GPU's memory is as reported and within its cap, and the ring can be freed between updates",
          "[simulated]") {
  constexpr std::int64_t kCap = 2 << 20;
  const bool keep = GENERATE(true, false);
  const Tensor tensor{"w", {1024, 1024}};
  const Side trainer = Side(Ranks{{all_of(tensor)}}).on({0});
  const Side engine = Side(Ranks{{all_of(tensor)}}).on({1});
  const std::vector<std::string> outcomes = run_each_on({{}, {}}, [&](const Node& node) {
    const cuda::Gpu& gpu = cuda::open_gpu(*node.options.device);
    const Allocation weights = gpu.allocate(4 << 20);
    MemorySource source(trainer.layout, 0, {weights.bytes});
    MemorySink sink(engine.layout, 0, {weights.bytes});
    const auto held = [&] { return simulator_count("device bytes") - std::ssize(weights.bytes); };
    std::optional<Connection> connection(
        std::in_place, node.group, std::vector<ShardSource*>(1 - node.number, &source),
        std::vector<Sink*>(node.number, &sink),
        Options{.digest = false, .device = node.options.device, .device_bytes = kCap, .keep_device_memory = keep});
    connection->update(1);
    const std::int64_t reported = connection->update(2).device_bytes;
    std::string outcome =
        fmt::format("{} MiB, {} freed, {} opens", reported >> 20, reported - held(), simulator_count("ipc opens"));
    connection.reset();
    return wait_until(after(Seconds(20)), [&] { return held() == 0 && simulator_count("pinned bytes") == 0; })
               ? outcome
               : "a leak";
  });
  CHECK(outcomes[0] == (keep ? "2 MiB, 0 freed, 0 opens" : "2 MiB, 2097152 freed, 0 opens"));
  CHECK(outcomes[1] == (keep ? "0 MiB, 0 freed, 1 opens" : "0 MiB, 0 freed, 3 opens"));
}

}  // namespace
}  // namespace reshard::test
