// Updates that succeed, on every kind of job.

#include <numeric>
#include <thread>

#include "support/catch.h"
#include "support/job.h"
#include "support/layouts.h"
#include "support/random_layouts.h"

namespace reshard::test {
namespace {

std::string sync_over(const Job& job, const Side& source, const Side& target, const Options& options) {
  return run(job, [&](const Process& process) { return sync(source, target, options, process.group); });
}

std::vector<int> processes(int begin, int end) {
  std::vector<int> numbers(end - begin);
  std::iota(numbers.begin(), numbers.end(), begin);
  return numbers;
}

TEST_CASE("each trainer updates an engine, colocated and separate") {
  FOR_EACH_JOB(job);
  const std::string config = config_of("mixtral");
  const Side engine(layout_of("vllm:tp=2", config));
  const Side loader(layout_of("hf", config, {.delivery = Delivery::tensors}));
  Options options = job.options();
  options.group_bytes = 2000;
  for (const char* spec : {"fsdp1:shard=3", "fsdp2:shard=2,replicate=2", "megatron:tp=2,pp=2,dp=2,ep=2"}) {
    INFO(spec);
    const Side trainer(layout_of(spec, config, {.dtype = DType::f32}));
    const int half = job.processes / 2;
    for (const Side& target : {engine, loader}) {
      CHECK(sync_over(job, trainer, target, options) == "right");
      CHECK(sync_over(job, trainer.on(processes(0, half)), target.on(processes(half, job.processes)), options) ==
            "right");
    }
  }
}

TEST_CASE("random layouts arrive as random layouts") {
  FOR_EACH_JOB(job);
  for (int round = 0; round < rounds(60); ++round) {
    const int seed = (round * 10 + job.processes) * 10 + static_cast<int>(job.transport);
    CAPTURE(seed);
    Random random(seed);
    const Pairing pairing = random_pairing(random, job.processes);
    Options options = job.options();
    options.bucket_bytes = random.pick<std::optional<std::int64_t>>({64, 100, 256, 1000, 4096, std::nullopt});
    options.group_bytes = random.pick({1, 200, 3000, 1 << 20});
    options.only = pairing.only;
    options.delta = random.one_in(3);
    const std::uint64_t threads = random.bits();
    CHECK(run(job, [&](const Process& process) {
            Options own = options;
            own.threads = 1 + (threads >> process.number) % 3;
            return sync(pairing.source, pairing.target, own, process.group);
          }) == "right");
  }
}

TEST_CASE("uneven FSDP1 shards, whose local sizes would give different bucket counts") {
  FOR_EACH_JOB(job);
  // One flat parameter of 1,025 elements over 4 ranks: three hold 257, and the last 254, which fit one bucket less.
  const Tensor matrix{"matrix", {25, 41}};
  const auto flat = [&](const std::vector<Box>& boxes) {
    Buffer buffer{"_flat_param", DType::f32, {257}, {}};
    std::int64_t offset = 0;
    for (const Box& box : boxes) {
      buffer.pieces.push_back({matrix, box, offset});
      offset += box[0].size() * box[1].size();
    }
    return std::vector{buffer};
  };
  const Side trainer(Ranks{flat({{{0, 6}, {0, 41}}, {{6, 7}, {0, 11}}}),
                           flat({{{6, 7}, {11, 41}}, {{7, 12}, {0, 41}}, {{12, 13}, {0, 22}}}),
                           flat({{{12, 13}, {22, 41}}, {{13, 18}, {0, 41}}, {{18, 19}, {0, 33}}}),
                           flat({{{18, 19}, {33, 41}}, {{19, 25}, {0, 41}}})});
  CHECK(sync_over(job, trainer, Side(Ranks(job.processes, {all_of(matrix)})), job.options()) == "right");
}

TEST_CASE("uneven FSDP1 shards of a model arrive, whatever the bucket size") {
  FOR_EACH_JOB(job);
  const std::string config = config_of("mixtral");
  const Side trainer(layout_of("fsdp1:shard=7", config));
  const Side engine(layout_of("vllm:tp=2", config));
  Options options = job.options();
  for (const int bytes : {64, 250, 1024}) {
    CAPTURE(bytes);
    options.bucket_bytes = bytes;
    CHECK(sync_over(job, trainer, engine, options) == "right");
  }
}

TEST_CASE("ranks with tensor lists of different lengths") {
  FOR_EACH_JOB(job);
  const Buffer a = all_of({"a", {300}});
  const Buffer b = all_of({"b", {300}});
  const Buffer c = all_of({"c", {300}});
  CHECK(sync_over(job, Side(Ranks{{a}, {c, b}, {}}), Side(Ranks{{b}, {}, {c, a, b}}), job.options()) == "right");
}

TEST_CASE("a process that hosts no rank still takes part") {
  FOR_EACH_JOB(job);
  const Side side = Side(Ranks{{all_of({"a", {300}})}}).on({1});
  CHECK(sync_over(job, side, side, job.options()) == "right");
}

TEST_CASE("tensor above bucket size: it goes in pieces, in bounded memory") {
  FOR_EACH_JOB(job);
  constexpr std::int64_t kBytes = 400'000;
  const Side side(Ranks{{all_of({"large", {kBytes / 4}})}});
  Options options = job.options();
  options.bucket_bytes = 4096;
  const std::vector<std::string> outcomes = run_each(job, [&](const Process& process) {
    Fixture fixture(side.on({0}), side.on({1}), process.group);
    Connection connection = fixture.connect(options);
    fixture.train(1);
    const Report report = connection.update(1);
    return fixture.verdict(1) + (report.working_bytes < kBytes / 2 ? "" : ", with too much memory") + ", " +
           std::to_string(report.buckets_sent) + " buckets, " + std::to_string(report.bytes_sent) + " out, " +
           std::to_string(report.bytes_received) + " in";
  });
  CHECK(outcomes[0] == "right, 98 buckets, 400000 out, 0 in");
  CHECK(outcomes[1] == "right, 0 buckets, 0 out, 400000 in");
}

TEST_CASE("large tensors arrive with the default options") {
  FOR_EACH_JOB(job);
  const Tensor matrix{"matrix", {768, 1024}};
  const auto columns = [&](Interval range) { return Buffer::holding(matrix, {{0, 768}, range}, DType::f32); };
  const Side trainer(Ranks{{rows_of(matrix, {0, 700}, DType::bf16)}, {rows_of(matrix, {700, 768}, DType::bf16)}});
  CHECK(sync_over(job, trainer, Side(Ranks{{columns({0, 24})}, {columns({24, 1024})}}), {.transport = job.transport}) ==
        "right");
}

TEST_CASE("strided source: a transposed view arrives on every transport") {
  FOR_EACH_JOB(job);
  const Tensor matrix{"matrix", {2, 3}};
  const Buffer transposed{"transposed", DType::f32, {3, 2}, {{matrix, whole(matrix.shape), 0, {1, 2}}}};
  CHECK(sync_over(job, Side(Ranks{{transposed}}), Side(Ranks(job.processes, {all_of(matrix)})), job.options()) ==
        "right");
}

TEST_CASE("unsharded buffer: shapes [1] and [] come out as they are") {
  FOR_EACH_JOB(job);
  const Tensor one{"one", {1}};
  const Tensor scalar{"scalar", {}};
  const Side target(Ranks{{all_of(one, DType::f32, Delivery::tensors), all_of(scalar, DType::f32, Delivery::tensors)}});
  CHECK(sync_over(job, Side(Ranks(2, {all_of(one), all_of(scalar)})).on({1}), target, job.options()) == "right");
}

TEST_CASE("MTP layers: a copy of the embedding is accepted, and the draft model is updated") {
  FOR_EACH_JOB(job);
  const Buffer embedding = all_of({"model.embed_tokens.weight", {20, 16}});
  const Buffer projection = all_of({"model.layers.1.eh_proj.weight", {16, 32}});
  Buffer copy = embedding;
  copy.name = "model.layers.1.embed_tokens.weight";
  const Side trainer(Ranks{{embedding}, {projection, copy}});
  const Side model_and_draft(Ranks{{embedding, copy, projection}});
  CHECK(sync_over(job, trainer, model_and_draft, job.options()) == "right");
}

TEST_CASE("FP8 blocks: both halves of a block get its scale, where the target's layout has a place for it") {
  FOR_EACH_JOB(job);
  const Tensor weight{"weight", {128, 128}};
  const Buffer scale = all_of({"weight_scale_inv", {1, 1}});
  const auto half = [&](Interval columns) { return Buffer::holding(weight, {{0, 128}, columns}, DType::f8_e4m3); };
  const Side engine(Ranks{{half({0, 64}), scale}, {half({64, 128}), scale}});
  CHECK(sync_over(job, Side(Ranks{{all_of(weight, DType::f8_e4m3), scale}}), engine, job.options()) == "right");
}

TEST_CASE("misaligned packing: an fp32 value follows three fp16 values") {
  FOR_EACH_JOB(job);
  const Side side(Ranks{
      {all_of({"three", {3}}, DType::f16, Delivery::tensors), all_of({"one", {1}}, DType::f32, Delivery::tensors)}});
  CHECK(sync_over(job, side.on({0}), side.on({1}), job.options()) == "right");
}

TEST_CASE("source not settled: nothing is read until acquire() returns") {
  FOR_EACH_JOB(job);
  const Tensor matrix{"matrix", {8, 100}};
  const Side trainer(Ranks{{rows_of(matrix, {0, 4})}, {rows_of(matrix, {4, 8})}});
  const Side engine(Ranks(job.processes, {all_of(matrix)}));
  CHECK(run(job, [&](const Process& process) {
          Fixture fixture(trainer, engine, process.group);
          Connection connection = fixture.connect(job.options());
          fixture.train(1);
          for (TestSource& source : fixture.sources) {
            source.on_acquire = [&] {
              std::this_thread::sleep_for(std::chrono::milliseconds(20 * source.rank()));
              source.shards.write_weights(2);
            };
          }
          connection.update(2);
          return fixture.verdict(2);
        }) == "right");
}

TEST_CASE("derived engine state: commit() runs once in each update, after the last bucket") {
  FOR_EACH_JOB(job);
  const Side trainer(Ranks{{all_of({"scale", {3000}})}});
  const Side engine(Ranks(job.processes, trainer.ranks[0]));
  CHECK(run(job, [&](const Process& process) {
          Fixture fixture(trainer, engine, process.group);
          Connection connection = fixture.connect(job.options());
          std::string seen;
          for (const Version version : {1, 2}) {
            TestSink& sink = fixture.sinks.front();
            sink.on_commit = [&] { seen += "commit " + sink.shards.fault(version); };
            const std::string verdict = fixture.update(connection, version);
            seen += verdict + "; ";
          }
          return seen;
        }) == "commit right; commit right; ");
}

TEST_CASE("addresses may change between updates, and connections may share a group and be moved") {
  FOR_EACH_JOB(job);
  const std::string config = config_of("mixtral");
  const Side trainer(layout_of("fsdp2:shard=3", config));
  const Side engine(layout_of("vllm:tp=2", config));
  const Side other_engine(layout_of("vllm:tp=4", config));
  CHECK(run(job, [&](const Process& process) {
          Fixture first(trainer, engine, process.group);
          Fixture second(trainer, other_engine, process.group);
          std::vector<Connection> connections;
          connections.push_back(first.connect(job.options()));
          connections.push_back(second.connect(job.options()));
          std::string seen;
          for (const Version version : {5, -1, 5}) {
            seen += first.update(connections[0], version);
            seen += second.update(connections[1], version + 1);
          }
          return seen;
        }) == "rightrightrightrightrightright");
}

}  // namespace
}  // namespace reshard::test
