// Times at which a missing wait shows: work that runs last, processes that lag, and updates that end early.
// remove_waits.py removes each wait from the code in turn, and expects one of these tests to fail.

#include <csignal>
#include <map>

#include "backends/transports/nccl/communicator.h"
#include "support/catch.h"
#include "support/job.h"
#include "support/layouts.h"
#include "support/transformed.h"
#include "tests/backends/devices/cuda/gpu_fixture.h"

namespace reshard::test {
namespace {

Options in_small_groups(const Node& node, Seconds timeout = Seconds(20)) {
  Options options = node.options;
  options.group_bytes = 2000;
  options.timeout = timeout;
  return options;
}

/// Whole fp32 tensors of `rows` KiB each, named `name` and a number.
std::vector<Buffer> slabs(const std::string& name, int count, std::int64_t rows, Delivery delivery = Delivery::shards) {
  std::vector<Buffer> buffers;
  buffers.reserve(count);
  for (int number = 0; number < count; ++number)
    buffers.push_back(all_of({name + std::to_string(number), {rows, 256}}, DType::f32, delivery));
  return buffers;
}

std::vector<Buffer> joined(std::vector<Buffer> first, const std::vector<Buffer>& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

void pause_in_each_turn() {
  on_each_watch([] { std::this_thread::sleep_for(std::chrono::microseconds(500)); });
}

TEST_CASE("an update is right whatever kind of work runs last", "[simulated]") {
  using enum GpuFixture::Places;
  const auto [fault, others, places] = GENERATE(table<std::string, NodeSpecs, GpuFixture::Places>({
      {"slow upload", {}, device},
      {"slow upload", {}, pageable},
      {"slow upload", {{}}, device},
      {"slow caller", {}, device},
      {"slow caller", {}, anywhere},
      {"slow digests", {}, device},
      {"slow local", {}, device},
      {"slow bounce", {}, pageable},
      {"slow download", {{1, {}}}, device},
      {"slow pack", {{1, 1}}, device},
      {"slow unpack", {{1, 1}}, device},
      {"slow nccl", {{1, 1}}, device},
      {"pageable is read late", {}, device},
  }));
  const bool digest = GENERATE(false, true);
  CAPTURE(fault, others.size(), digest);
  NodeSpecs node_specs = others;
  node_specs.insert(node_specs.begin(), NodeSpec());
  for (NodeSpec& node_spec : node_specs) node_spec.faults = fault;
  const Side trainer = Side(Ranks{joined(slabs("w", 12, 1), slabs("g", 6, 1))}).on({0});
  const Side engine =
      Side(Ranks{joined(slabs("w", 12, 1), slabs("g", 6, 1, Delivery::tensors))}).on({int(others.size())});
  CHECK(run_on(node_specs, [&, places = places](const Node& node) {
          Options options = in_small_groups(node);
          options.digest = digest;
          return gpu_sync(trainer, engine, node, options, places);
        }) == "right");
}

TEST_CASE("no slot is used again before a reader that lags has finished with it", "[simulated]") {
  // By CUDA IPC, shared memory, NCCL, and a neighbour's NCCL.
  const auto [node_specs, sources] = GENERATE(table<NodeSpecs, std::vector<int>>(
      {{{{}, {}}, {0}}, {{{}, {0, {}}}, {0}}, {{{}, {1, 1}}, {0}}, {{{}, {1, 1}, {0, 2}, {1, 1}}, {0, 1}}}));
  const int reader = static_cast<int>(node_specs.size()) - 1;
  Ranks trainer{slabs("w", 12, 4)};
  Ranks engine = trainer;
  if (sources.size() > 1) {
    // This makes process 1 the one that joins NCCL on its GPU.
    trainer.push_back(slabs("x", 1, 1));
    engine.push_back(trainer.back());
  }
  // Frozen tensors are a pass of their own, and the next begins while the reader is still in that.
  Names frozen;
  for (const Buffer& buffer : std::span(trainer.front()).first(GENERATE(0, 5))) frozen.push_back(buffer.name);
  CHECK(run_on(node_specs, [&, sources = sources](const Node& node) {
          if (node.number == reader) pause_in_each_turn();
          Options options = node.options;
          options.frozen = frozen;
          return gpu_sync(Side(trainer).on(sources), Side(engine).on({reader, 2}), node, options);
        }) == "right");
}

TEST_CASE("an NCCL group does not block the unpacking that its other end is waiting for", "[simulated]") {
  // Process 0 has one slot. Its bucket for 2 needs 1 to have read the one before, and 2's second for 1 comes after
  // that.
  constexpr std::int64_t kRows = 600;
  const Side trainer = Side(Ranks{joined(slabs("a", 1, kRows), slabs("b", 1, kRows)),
                                  joined(slabs("c", 1, kRows), slabs("d", 2, kRows))})
                           .on({0, 2});
  const Side engine(
      Ranks{slabs("c", 1, kRows), joined(slabs("a", 1, kRows), slabs("d", 2, kRows)), slabs("b", 1, kRows)});
  CHECK(run_on({{0, 0, "slow pack"}, {0, 1, "one queue"}, {1, 2}}, [&](const Node& node) {
          GpuFixture fixture(trainer, engine, node);
          Options options = in_small_groups(node);
          options.bucket_bytes = kRows << 10;
          options.device_bytes = 2 << 20;
          options.digest = false;
          Connection connection = fixture.fixture.connect(options);
          if (node.number == 0) pause_in_each_turn();
          return fixture.update(connection, 1);
        }) == "right");
}

TEST_CASE("a sink that waits for the whole GPU does not hold back a bucket that NCCL's other end needs",
          "[simulated]") {
  // Process 1 has no GPU, and reads process 0's bucket first. Until then, process 2 has no slot for 0's last group.
  const Side trainer =
      Side(Ranks{joined(slabs("a", 1, 2), slabs("g", 40, 2)), joined(slabs("b", 12, 2), slabs("h", 1, 2))}).on({0, 2});
  const Side engine(Ranks{joined(slabs("g", 40, 2, Delivery::tensors), slabs("h", 1, 2, Delivery::tensors)),
                          joined(slabs("a", 1, 2), slabs("b", 12, 2))});
  CHECK(run_on({{0, 0, "slow download"}, {0, {}}, {1, 1}}, [&](const Node& node) {
          GpuFixture fixture(trainer, engine, node);
          if (node.number == 0)
            fixture.fixture.sinks.front().on_take = [&](const TensorGroup&) { fixture.gpu->finish_all(); };
          Connection connection = fixture.fixture.connect(in_small_groups(node));
          return fixture.update(connection, 1);
        }) == "right");
}

TEST_CASE("the deadline frees a sink that waits for the whole GPU while NCCL waits for a dead sender", "[nccl]") {
  Side trainer = Side(Ranks{slabs("g", 20, 2)}).on({1});
  trainer.on_demand = true;
  const Side engine(Ranks{slabs("g", 20, 2, Delivery::tensors)});
  const std::vector<std::string> outcomes = run_each_on({{}, {1, 1}}, [&](const Node& node) {
    GpuFixture fixture(trainer, engine, node);
    for (TestSource& source : fixture.fixture.sources) {
      source.on_read = [](std::size_t buffer) { buffer < 12 ? 0 : std::raise(SIGKILL); };
    }
    for (TestSink& sink : fixture.fixture.sinks) sink.on_take = [&](const TensorGroup&) { fixture.gpu->finish_all(); };
    Connection connection = fixture.fixture.connect(in_small_groups(node, Seconds(is_simulated() ? 3 : 20)));
    return fixture.update(connection, 1);
  });
  CHECK_THAT(outcomes[0], mentions("PeerError") && mentions("process 1"));
  CHECK(outcomes[1] == "signal 9");
}

TEST_CASE("a connection that uses NCCL may rest for longer than its timeout", "[simulated]") {
  CHECK(run_on({{}, {1, 1}}, [&](const Node& node) {
          const Side side(Ranks{slabs("w", 1, 1)});
          GpuFixture fixture(side.on({0}), side.on({1}), node);
          Connection connection = fixture.fixture.connect(in_small_groups(node, Seconds(3)));
          const std::string first = fixture.update(connection, 1);
          std::this_thread::sleep_for(Seconds(3.1));
          node.barrier();
          return first + fixture.update(connection, 2);
        }) == "rightright");
}

TEST_CASE("an update that is interrupted leaves nothing on the GPU", "[simulated]") {
  // Process 0 sends to 2, and receives from 3, which dies first. It is interrupted when its counts are as `wanted`.
  using Counts = std::map<std::string, int>;
  const auto [node_specs, wanted] = GENERATE(table<NodeSpecs, Counts>({
      {{{0, 0, "slow pack"}, {}, {}, {}}, {{"queued pack", 1}}},
      {{{0, 0, "slow download"}, {}, {0, {}}, {}}, {{"queued download", 1}}},
      // These are behind a receive that never ends.
      {{{0, 0, "slow pack,one queue"}, {}, {0, {}}, {1, 1}}, {{"queued nccl", 1}, {"queued download", 1}}},
      {{{0, 0, "slow pack,one queue"}, {}, {}, {1, 1}}, {{"queued nccl", 1}, {"launches", 9}}},
  }));
  const Side trainer = Side(Ranks{slabs("a", 1, 2), slabs("b", 12, 2)}).on({3, 0});
  const Side engine = Side(trainer.ranks).on({0, 2});
  const std::vector<std::string> outcomes = run_each_on(node_specs, [&, wanted = wanted](const Node& node) {
    Side own = trainer;
    own.on_demand = node.number == 3;
    GpuFixture fixture(own, engine, node);
    if (node.number == 3) fixture.fixture.sources.front().on_read = [](std::size_t) { std::raise(SIGKILL); };
    Connection connection = fixture.fixture.connect(node.options);
    on_each_watch([&] {
      if (node.has_ended(0)) throw PeerError("left alone");
    });
    if (node.number != 0) return fixture.update(connection, 1);
    bool is_due = false;
    on_each_watch([&] {
      is_due |= std::ranges::all_of(
          wanted, [](const auto& least) { return simulator_count(least.first.c_str()) >= least.second; });
      if (is_due) throw PeerError("interrupted");
    });
    const std::string outcome = outcome_of([&] { return fixture.update(connection, 1); });
    return fmt::format("{}, with {} queued", outcome, simulator_count("queued"));
  });
  CHECK_THAT(outcomes[0], mentions("interrupted, with 0 queued"));
}

TEST_CASE("a connection that is closed after a refused update leaves nothing on the GPU", "[simulated]") {
  const std::vector<std::string> outcomes = run_each_on({{0, 0, "slow upload"}, {}}, [](const Node& node) {
    GpuFixture fixture(small_trainer().on({0}), small_engine().on({1}), node);
    for (TestSink& sink : fixture.fixture.sinks) sink.on_begin = [] { throw InputError("refused"); };
    const std::string outcome = outcome_of([&] {
      Connection connection = fixture.fixture.connect(node.options);
      return fixture.update(connection, 1);
    });
    return fmt::format("{}, with {} queued", outcome, simulator_count("queued"));
  });
  CHECK_THAT(outcomes[0], mentions("refused, with 0 queued"));
}

TEST_CASE("an abort keeps the buffers until the stream has emptied, and is left behind if it blocks", "[simulated]") {
  const bool blocks = GENERATE(false, true);
  CHECK(run_on({{0, 0, blocks ? "abort blocks" : "slow abort"}}, [&](const Node&) {
          const cuda::Gpu& gpu = cuda::open_gpu(0);
          cuda::Communicator communicator(gpu, cuda::make_nccl_id(gpu), 1, 0);
          const auto settle = [&] { return wait_until(after(Seconds(20)), [&] { return communicator.is_ready(); }); };
          Allocation room = gpu.allocate(100);
          if (settle()) communicator.start({{{cuda::Communicator::Transfer::Way::receive, 0, room.bytes}}});
          if (settle()) communicator.abort(std::move(room.owner), Seconds(blocks ? 0.05 : 20));
          return fmt::format("{} queued, {} bytes", simulator_count("queued"), simulator_count("device bytes"));
        }) == (blocks ? "1 queued, 100 bytes" : "0 queued, 0 bytes"));
}

TEST_CASE("NCCL neither overlaps the trainer's collectives nor leaves anything in their way", "[simulated]") {
  CHECK(run_on({{}, {1, 1}}, [](const Node& node) {
          GpuFixture fixture(small_trainer(), small_engine(), node);
          const cuda::OwnedStream side_stream = fixture.gpu->make_stream();
          simulator_collective(*fixture.gpu, side_stream.get());
          Connection connection = fixture.fixture.connect(node.options);
          for (const Version version : {1, 2}) {
            fixture.train(version);
            simulator_collective(*fixture.gpu, fixture.stream);
            connection.update(version);
          }
          return fixture.verdict(2);
        }) == "right");
}

TEST_CASE("the caller's stream is waited for until the deadline, by an update that quantises too", "[simulated]") {
  const bool quantizes = GENERATE(false, true);
  const bool hangs = GENERATE(false, true);
  const Tensor matrix{"w", {128, 40}};
  const Side trainer(Ranks{{all_of(matrix)}});
  const Side engine =
      quantizes ? Side(Ranks{{all_of(matrix, DType::f8_e4m3), all_of({"w_scale_inv", {1, 1}})}}) : trainer;
  const Transformed reference(trainer, engine, 1);
  const std::string outcome = run_on({{0, 0, hangs ? "collective hangs" : "slow collective"}}, [&](const Node& node) {
    const cuda::Gpu& gpu = cuda::open_gpu(0);
    const cuda::OwnedStream stream = gpu.make_stream();
    Fixture fixture(trainer, engine);
    Connection connection = fixture.connect(in_small_groups(node, Seconds(hangs ? 0.1 : 20)));
    reference.train(fixture);
    simulator_collective(gpu, stream.get());
    connection.update(1, stream.get());
    return reference.verdict(fixture);
  });
  CHECK(outcome ==
        (hangs ? "SystemError: timed out waiting for the earlier work on the caller's CUDA stream" : "right"));
}

TEST_CASE("no call breaks a graph that another thread is capturing", "[simulated]") {
  CHECK(run_on({{0, 0, "capturing"}, {0, 0, "capturing"}}, [](const Node& node) {
          return gpu_sync(small_trainer(), small_engine(), node, node.options, GpuFixture::Places::anywhere);
        }) == "right");
}

}  // namespace
}  // namespace reshard::test
