// What is denied, wrong or broken: a slower way with a warning, or an error that names the cause.

#include <csignal>
#include <cstdlib>

#include "interface/support/deadline.h"
#include "support/catch.h"
#include "support/job.h"
#include "tests/backends/devices/cuda/gpu_fixture.h"

namespace reshard::test {
namespace {

std::string sync_on(
    const NodeSpecs& node_specs, const std::function<void(Options&)>& adjust = [](Options&) {}) {
  return run_on(node_specs, [&](const Node& node) {
    Options options = node.options;
    adjust(options);
    return gpu_sync(small_trainer(), small_engine(), node, options);
  });
}

/// Of two processes that have both gone the slower way, and each warned of the other.
void check_detour(const std::string& outcome, const std::string& way, const std::string& cause) {
  for (const char* peer : {"process 0", "process 1"}) {
    CHECK_THAT(outcome,
               mentions(fmt::format("right; {} does not reach {}, so buckets go through host memory", way, peer)));
  }
  CHECK_THAT(outcome, mentions(cause));
}

TEST_CASE("where CUDA IPC is denied, buckets go through host memory with a warning", "[simulated]") {
  check_detour(sync_on({{0, 0, "no ipc export"}, {}}), "CUDA IPC", "cuIpcGetMemHandle failed");
  check_detour(sync_on({{}, {0, 0, "no ipc import"}}), "CUDA IPC", "CUDA_ERROR_NOT_PERMITTED");
  check_detour(sync_on({{0, 0, "no peer access"}, {0, 1}}), "CUDA IPC", "cuIpcOpenMemHandle failed");
}

TEST_CASE("where NCCL cannot be had, buckets go through host memory with a warning", "[simulated]") {
  check_detour(sync_on({{}, {1, 1, "other nccl"}}), "NCCL", "but process 1 has 2.");
  check_detour(sync_on({{}, {1, 1, "nccl cannot join"}}), "NCCL", "process 1: NCCL failed");
  check_detour(sync_on({{}, {1, 1, "nccl never joins"}}, [](Options& options) { options.timeout = Seconds(4); }),
               "NCCL", "timed out joining");
  check_detour(sync_on({{}, {1, 1}}, [](Options&) { ::setenv("NCCL_COMM_BLOCKING", "1", 1); }), "NCCL",
               "NCCL_COMM_BLOCKING");
  check_detour(sync_on({{0, 0, "nccl cannot send"}, {1, 1, "nccl cannot send"}}), "NCCL", "working in the background");
  // As in two containers that share a GPU.
  check_detour(sync_on({{}, {1, 0}}), "NCCL", "share a GPU");
}

TEST_CASE("an engine that cannot open its trainer's ring does without NCCL, and the rest keep it", "[simulated]") {
  const std::vector<std::string> outcomes =
      run_each_on({{0, 0}, {0, 0, "no ipc import"}, {1, 1}, {1, 1}}, [](const Node& node) {
        return gpu_sync(small_trainer().on({0, 2}), small_engine().on({1, 3}), node, node.options);
      });
  CHECK_THAT(outcomes[1],
             mentions("right; CUDA IPC does not reach process 0") && mentions("NCCL does not reach process 2"));
  CHECK(outcomes[3] == "right");
}

TEST_CASE("NCCL that was asked for is not done without", "[simulated]") {
  const auto insist = [](Options& options) { options.transport = TransportChoice::nccl; };
  CHECK_THAT(sync_on({{}, {1, 1, "other nccl"}}, insist),
             mentions("SystemError: process 0: NCCL was asked for, but does not reach process 1") && !mentions("|"));
  CHECK(sync_on({{}, {0, {}}}, insist) == "InputError: process 1: NCCL was asked for, but no GPU");
}

TEST_CASE("a GPU that cannot be used is refused on every process", "[simulated]") {
  CHECK(sync_on({{}}, [](Options& options) { options.device = 5; }) ==
        "InputError: there is no GPU 5: this process sees 2");
  const auto connect = [](const NodeSpecs& node_specs) {
    return run_on(node_specs,
                  [](const Node& node) { return sync(small_trainer(), small_engine(), node.options, node.group); });
  };
  CHECK_THAT(connect({{}, {0, 0, "old gpu"}}),
             mentions("process 1: GPU 1 (Simulated GPU) has compute capability 7.0") && !mentions("|"));
  CHECK_THAT(connect({{0, 0, "old driver"}}), mentions("but the driver runs only CUDA"));
  CHECK_THAT(connect({{0, 0, "stub"}}), mentions("is the toolkit's stub"));
}

TEST_CASE("buckets that exceed the cap on GPU memory are refused") {
  CHECK(sync_on({{}}, [](Options& options) { options.device_bytes = 1000; }) ==
        "InputError: the GPU memory for buckets must be at least 2097152 bytes, not 1000");
  const Tensor tensor{"w", {1024, 1024}};
  const Side side(Ranks{{Buffer::holding(tensor, whole(tensor.shape), DType::f32)}});
  CHECK_THAT(
      run_on({{}, {}},
             [&](const Node& node) {
               MemorySource source(side.layout, 0, {});
               MemorySink sink(side.layout, 0, {});
               const Connection connection(
                   node.group, std::vector<ShardSource*>(1 - node.number, &source),
                   std::vector<Sink*>(node.number, &sink),
                   {.bucket_bytes = 4 << 20, .device = node.options.device, .device_bytes = 3 << 20});
               return "connected";
             }),
      mentions("InputError: process 0: buckets may take 3145728 bytes of GPU memory, but need at least 6291456"));
}

TEST_CASE("a buffer on another GPU, or with no memory behind it, is refused by name before a byte moves",
          "[simulated]") {
  const std::string whereabouts = GENERATE("elsewhere", "freed", "asleep");
  const bool is_gone = whereabouts != "elsewhere";
  const std::string outcome = run_on({{}}, [&](const Node& node) {
    GpuFixture fixture(small_trainer(), small_engine(), node);
    Connection connection = fixture.fixture.connect(node.options);
    fixture.train(1);
    TestSink& sink = fixture.fixture.sinks.back();
    Allocation stray = cuda::open_gpu(is_gone ? 0 : 1).allocate(sink.shards.memory(0).size());
    sink.rebind(0, stray.bytes);
    if (whereabouts == "freed") stray = {};
    if (whereabouts == "asleep") simulator_unmap(stray.bytes.data());
    const std::string refusal = outcome_of([&] { return std::to_string(connection.update(1).bytes_sent); });
    const std::int64_t launches = simulator_count("launches");
    return fmt::format("{}; {} launches; then {}", refusal, launches, fixture.update(connection, 2));
  });
  CHECK_THAT(outcome, mentions("InputError: target rank 1: model.embed_tokens.weight") &&
                          mentions(is_gone ? "has no memory behind its address"
                                           : "is on GPU 1, but the connection is on GPU 0") &&
                          mentions("; 0 launches; then right"));
}

TEST_CASE("a source or a sink that throws fails the update everywhere, and the next one succeeds") {
  const NodeSpecs node_specs = GENERATE(NodeSpecs{{}, {}}, NodeSpecs{{}, {1, 1}}, NodeSpecs{{}, {0, {}}});
  const bool in_sink = GENERATE(false, true);
  Side trainer = small_trainer().on({0});
  trainer.on_demand = !in_sink;
  const std::string outcome = run_on(node_specs, [&](const Node& node) {
    GpuFixture fixture(trainer, small_loader().on({1}), node);
    Options options = node.options;
    options.group_bytes = 2000;
    Connection connection = fixture.fixture.connect(options);
    int calls = 0;
    const auto trip = [&](const auto& /*what*/) {
      if (++calls == 3) throw SystemError("tripped");
    };
    for (TestSource& source : fixture.fixture.sources) source.on_read = trip;
    for (TestSink& sink : fixture.fixture.sinks) {
      if (in_sink) sink.on_take = trip;
    }
    const std::string failure = outcome_of([&] { return fixture.update(connection, 1); });
    return failure + "; then " + fixture.update(connection, 2);
  });
  CHECK_THAT(outcome, mentions("SystemError") && mentions("tripped; then right") && !mentions("|"));
}

/// Each process's outcome of one update from process 0 to process 1, and whether it committed.
std::vector<std::string> broken_update(const NodeSpecs& node_specs,
                                       const std::function<void(const Node&, Fixture&)>& prepare) {
  return run_each_on(node_specs, [&](const Node& node) {
    GpuFixture fixture(small_trainer().on({0}), small_loader().on({1}), node);
    Options options = node.options;
    options.group_bytes = 2000;
    options.timeout = Seconds(is_simulated() ? 3 : 20);
    Connection connection = fixture.fixture.connect(options);
    prepare(node, fixture.fixture);
    const std::string outcome = outcome_of([&] { return fixture.update(connection, 1); });
    return outcome + (!fixture.fixture.sinks.empty() && fixture.fixture.sinks.front().version() ? "; committed" : "");
  });
}

TEST_CASE("a reader that dies is named at the deadline, and nothing is left waiting on the GPU") {
  const NodeSpecs node_specs = GENERATE(NodeSpecs{{0, 0, "one queue"}, {}}, NodeSpecs{{0, 0, "one queue"}, {1, 1}});
  const std::vector<std::string> outcomes = broken_update(node_specs, [](const Node&, Fixture& fixture) {
    for (TestSink& sink : fixture.sinks) sink.on_take = [](const TensorGroup&) { std::raise(SIGKILL); };
  });
  CHECK_THAT(outcomes[0], mentions("PeerError") && mentions("process 1"));
  CHECK(outcomes[1] == "signal 9");
}

TEST_CASE("a GPU or a link that fails part-way fails the update everywhere", "[simulated]") {
  const auto [node_specs, cause] =
      GENERATE(table<NodeSpecs, std::string>({{{{0, 0, "kernel crashes"}, {}}, "CUDA_ERROR_ILLEGAL_ADDRESS"},
                                              {{{}, {0, 0, "kernel crashes"}}, "CUDA_ERROR_ILLEGAL_ADDRESS"},
                                              {{{0, 0, "nccl breaks"}, {1, 1}}, "a transfer through NCCL failed"}}));
  const std::vector<std::string> outcomes = broken_update(node_specs, [](const Node&, Fixture&) {});
  CHECK_THAT(outcomes[0], mentions(cause));
  CHECK_THAT(outcomes[1], mentions("Error: ") && !mentions("committed"));
}

TEST_CASE("a receive that has failed is not taken for a bucket", "[simulated]") {
  const auto body = [](const Node& node) {
    return gpu_sync(small_trainer().on({1}), small_engine().on({0}), node, node.options);
  };
  const int seed = GENERATE(range(1, 13));
  CHECK_THAT(run_on({{0, 0, "nccl breaks"}, {1, 1, "nccl breaks"}}, body, seed),
             mentions("PeerError: a transfer through NCCL failed"));
}

TEST_CASE("a ring is freed only after its reader has closed it or died, and closing waits for neither", "[simulated]") {
  const bool dies = GENERATE(false, true);
  const std::vector<std::string> outcomes =
      run_each_on({{}, {0, 0, "slow close"}}, [&](const Node& node) -> std::string {
        Fixture fixture(small_trainer().on({0}), small_engine().on({1}), node.group);
        std::optional<Connection> connection = fixture.connect(node.options);
        if (node.number == 0) connection.reset();
        const std::int64_t held = simulator_count("device bytes");
        node.barrier();
        if (node.number == 1 && dies) std::raise(SIGKILL);
        connection.reset();
        const bool is_freed = wait_until(after(Seconds(20)), [] { return simulator_count("device bytes") == 0; });
        return fmt::format("{} MiB held, and then {}", held >> 20, is_freed ? "freed" : "kept");
      });
  CHECK(outcomes[0] == "2 MiB held, and then freed");
}

}  // namespace
}  // namespace reshard::test
