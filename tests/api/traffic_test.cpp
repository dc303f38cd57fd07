// How many bytes travel, and by which way: deltas, relays, and a source's replicas.

#include <array>
#include <stdexcept>

#include <fmt/format.h>

#include "interface/layout/geometry.h"
#include "interface/transport.h"
#include "support/catch.h"
#include "support/job.h"
#include "support/layouts.h"
#include "support/tampering.h"
#include "support/transformed.h"

namespace reshard::test {
namespace {

/// The bytes that each process sends in one update.
std::vector<std::string> bytes_sent(const Job& job, const Side& trainer, const Side& engine) {
  return run_each(job, [&](const Process& process) {
    Fixture fixture(trainer, engine, process.group);
    Options options = job.options();
    options.bucket_bytes = 1 << 14;
    Connection connection = fixture.connect(options);
    fixture.train(1);
    const Report report = connection.update(1);
    return fixture.verdict(1) == "right" ? std::to_string(report.bytes_sent) : fixture.verdict(1);
  });
}

TEST_CASE("a bucket enters each host once, and hosts pass it on") {
  const Delivery delivery = GENERATE(Delivery::shards, Delivery::tensors);
  const Tensor tensor{"a", {50, 1000}};
  const Job job{6, TransportChoice::automatic, {0, 1, 1, 2, 3, 3}};
  const Side engine(Ranks(5, {all_of(tensor, DType::f32, delivery)}));
  CHECK(bytes_sent(job, Side(Ranks{{all_of(tensor)}}).on({0}), engine.on({1, 2, 3, 4, 5})) ==
        Names{"200000", "400000", "0", "200000", "200000", "0"});
}

TEST_CASE("a head that two ranks fuse with different others crosses once, and is audited on both") {
  const Tensor queries{"q", {2, 1024}};
  const Tensor key{"k", {1, 1024}};
  const auto fused = [&](std::int64_t head) {
    const Box box{{head, head + 1}, {0, 1024}};
    return Buffer{"qk", DType::f32, {2, 1024}, {{queries, box}, {key, {{0, 1}, {0, 1024}}, 1024}}};
  };
  const Side trainer(Ranks{{all_of(queries), all_of(key)}});
  const Side engine(Ranks{{fused(0)}, {fused(1)}});
  CHECK(bytes_sent({3, TransportChoice::automatic, {0, 1, 1}}, trainer.on({0}), engine.on({1, 2})).front() == "12288");

  Fixture fixture(trainer, engine);
  Connection connection = fixture.connect();
  fixture.train(1);
  connection.update(1);
  const int rank = GENERATE(0, 1);
  fixture.sinks[rank].shards.memory(0).back() ^= std::byte{1};
  CHECK_THROWS_WITH(connection.audit(), mentions(fmt::format("k has changed in qk on target rank {}", rank)));
}

TEST_CASE("a source's replicas share what goes to another host evenly") {
  const std::vector held{all_of({"a", {192, 1024}}, DType::bf16)};
  const Job job{4, TransportChoice::automatic, {0, 0, 0, 1}};
  CHECK(bytes_sent(job, Side(Ranks(3, held)).on({0, 1, 2}), Side(Ranks{held}).on({3})) ==
        Names{"131072", "131072", "131072", "0"});
}

/// Process 0 sends one tensor, of whose elements a step changes every hundredth, to all others.
struct SmallSteps {
  explicit SmallSteps(const Job& given) : job(given) {
    options.delta = true;
    options.bucket_bytes = 1 << 14;
  }

  [[nodiscard]] Fixture fixture(const ProcessGroup& group) const {
    return {Side(Ranks{held}).on({0}), Side(Ranks(job.processes, held)), group};
  }

  /// Takes `steps` from the weights of version 1, spoils the engine's, and updates them. Returns the bytes received.
  [[nodiscard]] std::int64_t update(Fixture& fixture, Connection& connection, int steps) const {
    const auto step = [&](Shards& shards) {
      for (std::size_t at = 0; at < shards.memory(0).size(); at += 200) shards.memory(0)[at] ^= std::byte(steps);
    };
    fixture.train(1);
    for (TestSource& source : fixture.sources) step(source.shards);
    const Report report = connection.update(1);
    for (TestSink& sink : fixture.sinks) step(sink.shards);
    if (fixture.verdict(1) != "right") throw std::runtime_error(fixture.verdict(1));
    return report.bytes_received;
  }

  Job job;
  Options options = job.options();
  std::vector<Buffer> held{all_of({"a", {32, 1000}}, DType::bf16)};
};

TEST_CASE("deltas send only the changes, and everything after a failure") {
  FOR_EACH_JOB(job);
  const SmallSteps steps(job);
  const std::vector<std::string> seen = run_each(job, [&](const Process& process) {
    Fixture fixture = steps.fixture(process.group);
    Connection connection = fixture.connect(steps.options);
    std::vector<std::int64_t> bytes;
    for (const int count : {0, 1, 1}) bytes.push_back(steps.update(fixture, connection, count));
    if (process.number == 1) fixture.sinks[0].on_commit = [] { throw std::runtime_error("no"); };
    const std::string failure = outcome_of([&] { return std::to_string(steps.update(fixture, connection, 2)); });
    fixture.sinks[0].on_commit = [] {};
    for (const int count : {2, 3}) bytes.push_back(steps.update(fixture, connection, count));
    return fmt::format("{}; {}", failure.substr(0, failure.find(':')), fmt::join(bytes, " "));
  });
  // 320 changes, at three bytes each.
  for (int process = 1; process < job.processes; ++process)
    CHECK(seen[process] == "SystemError; 64000 960 0 64000 960");
}

TEST_CASE("a delta on the wrong base is an error that names the tensor, and the retry goes whole") {
  const SmallSteps steps({2, TransportChoice::network});
  // An update has four buckets. A wrong gap puts the changes of the fifth in the wrong places, as a wrong base would.
  Tampering tampering;
  tampering.on_bucket = [&](Memory bucket) {
    if (tampering.buckets.size() == 5) bucket[kHeaderBytes] ^= std::byte{1};
    return true;
  };
  const std::vector<std::string> seen = run_each(steps.job, [&](const Process& process) {
    Fixture fixture = steps.fixture(process.number == 0 ? tampered_with(process.group, tampering) : process.group);
    Connection connection = fixture.connect(steps.options);
    static_cast<void>(steps.update(fixture, connection, 0));
    std::string text = outcome_of([&] { return std::to_string(steps.update(fixture, connection, 1)); });
    text += fixture.sinks[0].version() ? "; committed; " : "; incomplete; ";
    return text + std::to_string(steps.update(fixture, connection, 1));
  });
  CHECK_THAT(seen[1], mentions("SystemError: a did not reach target rank 1"));
  CHECK(seen[1].ends_with("; incomplete; 64000"));
}

TEST_CASE("a delta of merged and quantised weights is small, and enters each host once") {
  const Job job{5, TransportChoice::automatic, {0, 1, 1, 2, 2}};
  const Tensor matrix{"w", {256, 400}};
  const Side trainer =
      Side(Ranks{{rows_of(matrix, {0, 100}), all_of({"w.lora_A", {1, 400}})},
                 {rows_of(matrix, {100, 256}), all_of({"w.lora_B", {256, 1}}), all_of({"w.lora_scale", {}})}})
          .on({0});
  const Side engine =
      Side(Ranks(4, {all_of(matrix, DType::f8_e4m3), all_of({"w_scale_inv", {2, 4}})})).on({1, 2, 3, 4});
  const std::array versions{Transformed(trainer, engine, kNearlySettled),
                            Transformed(trainer, engine, kNearlySettled + 1)};
  const std::vector<std::string> outcomes = run_each(job, [&](const Process& process) {
    Fixture fixture(trainer, engine, process.group);
    Connection connection = fixture.connect({.threads = 1, .delta = true});
    std::string outcome;
    for (const Transformed& reference : versions) {
      reference.train(fixture);
      const std::int64_t sent = connection.update(reference.version()).bytes_sent;
      outcome += fmt::format("{}, {}; ", reference.verdict(fixture),
                             sent < 25'000 ? "little" : fmt::format("{} times", sent / element_count(matrix.shape)));
    }
    return outcome;
  });
  CHECK(outcomes.front() == "right, 1 times; right, little; ");
  for (const std::string& outcome : outcomes) CHECK_THAT(outcome, mentions("; right, little; "));
}

}  // namespace
}  // namespace reshard::test
