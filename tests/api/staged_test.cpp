// Updates that go into host memory first, and are swapped in.

#include <atomic>
#include <deque>
#include <set>
#include <thread>

#include <fmt/format.h>

#include <reshard/staged.h>

#include "interface/support/deadline.h"
#include "support/allocations.h"
#include "support/catch.h"
#include "support/job.h"
#include "support/layouts.h"
#include "support/random_layouts.h"

namespace reshard::test {
namespace {

/// A fixture whose sinks are all staged.
struct StagedFixture : Fixture {
  StagedFixture(const Side& source, const Side& target, const Options& options,
                const ProcessGroup& processes = ProcessGroup::alone())
      : Fixture(source, target, processes) {
    only = options.only;
    std::vector<Sink*> list;
    for (TestSink& sink : sinks) list.push_back(&staged_sinks.emplace_back(sink, options));
    connection.emplace(group, source_list(), list, options);
  }

  /// Changes the trainer's weights, and leaves the engine's as they are.
  void stage(Version version) {
    for (TestSource& source : sources) source.shards.write_weights(version);
    connection->update(version);
  }

  void swap_all() {
    for (StagedSink& staged : staged_sinks) staged.swap();
  }

  std::deque<StagedSink> staged_sinks;
  std::optional<Connection> connection;
};

StagedFixture staged_mixtral(Delivery delivery = Delivery::shards, bool delta = false) {
  const std::string config = config_of("mixtral");
  return {Side(layout_of("fsdp2:shard=3", config)),
          Side(layout_of(delivery == Delivery::shards ? "vllm:tp=2" : "hf", config, {.delivery = delivery})),
          {.group_bytes = 2000, .threads = 2, .delta = delta}};
}

std::string outcome_of_swap(StagedSink& staged, std::optional<Version> version = {}) {
  return outcome_of([&] { return std::to_string(staged.swap(version)); });
}

TEST_CASE("random layouts and subsets reach a staged sink only at the swap") {
  for (int seed = 0; seed < rounds(200); ++seed) {
    CAPTURE(seed);
    Random random(seed);
    const Pairing pairing = random_pairing(random, 1);
    StagedFixture fixture(
        pairing.source, pairing.target,
        {.group_bytes = random.pick({1, 200, 1 << 20}), .threads = 1, .only = pairing.only, .delta = random.one_in(2)});
    for (const Version version : {Version{2}, kNearlySettled + 1}) {
      fixture.train(version);
      REQUIRE(fixture.connection->update(version).pause == Seconds::zero());
      REQUIRE(fixture.untouched());
      fixture.swap_all();
      REQUIRE(fixture.verdict(version) == "right");
    }
    fixture.stage(kNearlySettled);
    REQUIRE(fixture.verdict(kNearlySettled + 1) == "right");
    fixture.connection.reset();
    fixture.swap_all();
    REQUIRE(fixture.verdict(kNearlySettled) == "right");
  }
}

TEST_CASE("staged deltas arrive between processes, through relays, and beside frozen tensors") {
  for (int seed = 0; seed < rounds(40); ++seed) {
    CAPTURE(seed);
    Random random(seed);
    const Job job{3, TransportChoice::automatic, {0, 1, random.between(1, 2)}};
    const Pairing pairing = random_pairing(random, job.processes);
    Options options = job.options();
    options.bucket_bytes = random.pick({64, 256, 4096});
    options.delta = true;
    for (const Tensor& tensor : pairing.source.layout.tensors()) {
      if (random.one_in(3)) options.frozen.push_back(tensor.name);
    }
    CHECK(run(job, [&](const Process& process) {
            StagedFixture fixture(pairing.source, pairing.target, options, process.group);
            std::set<std::string> verdicts;
            for (const Version step : {0, 1, 1, 2}) {
              fixture.stage(kNearlySettled + step);
              fixture.swap_all();
              verdicts.insert(fixture.verdict(kNearlySettled + step));
            }
            return fmt::to_string(fmt::join(verdicts, "; "));
          }) == "right");
  }
}

TEST_CASE("with deltas a swap writes only what differs, unless the engine's weights are not those that were compared") {
  const Side side(
      Ranks{{all_of({"large", {2100, 1000}}, DType::bf16), all_of({"odd", {7}}, DType::u8), all_of({"steady", {8}})}});
  StagedFixture fixture(side, side, {.delta = true});
  TestSink& sink = fixture.sinks.front();
  fixture.train(kNearlySettled + 1);
  fixture.connection->update(kNearlySettled + 1);
  fixture.swap_all();
  fixture.stage(kNearlySettled);
  const Memory weights = sink.shards.memory(0);
  const Memory wanted = fixture.sources.front().shards.memory(0);
  REQUIRE(std::ranges::equal(weights.last(2), wanted.last(2)));
  weights.back() ^= std::byte{1};
  sink.shards.memory(1).front() ^= std::byte{1};

  SECTION("the same") {
    fixture.swap_all();
    // That it has not been mended shows that it was not written.
    weights.back() ^= std::byte{1};
  }
  SECTION("overwritten") {
    sink.shards.write_weights(kNearlySettled + 2);
    fixture.swap_all();
  }
  SECTION("overwritten where nothing changes") {
    REQUIRE(std::ranges::equal(sink.shards.memory(2), fixture.sources.front().shards.memory(2)));
    sink.on_begin = [&] { std::ranges::fill(sink.shards.memory(2), std::byte()); };
    fixture.swap_all();
  }
  SECTION("moved") {
    fixture.train(kNearlySettled);
    fixture.swap_all();
  }
  SECTION("lost") {
    sink.lose_weights();
    fixture.swap_all();
  }
  CHECK(fixture.verdict(kNearlySettled) == "right");
}

TEST_CASE("a failure while staging leaves the version whole, and nothing to swap in") {
  StagedFixture fixture = staged_mixtral(GENERATE(Delivery::shards, Delivery::tensors));
  StagedSink& staged = fixture.staged_sinks.front();
  const auto refuses = [&] { return outcome_of_swap(staged).starts_with("InputError: no version is staged"); };
  CHECK(refuses());
  fixture.train(1);
  fixture.connection->update(1);
  CHECK(outcome_of_swap(staged, 2) == "InputError: version 2 is not staged; version 1 is");
  fixture.swap_all();
  CHECK(refuses());

  fixture.stage(2);
  CHECK(staged.staged() == 2);
  // An update that gets no further than its first byte.
  static_cast<void>(staged.begin(3));
  CHECK(refuses());
  staged.commit(3);
  staged.abort(Aftermath::incomplete);
  CHECK(refuses());
  CHECK(fixture.verdict(1) == "right");
}

TEST_CASE("a swap that fails aborts the wrapped sink, and can be tried again") {
  StagedFixture fixture = staged_mixtral();
  TestSink& sink = fixture.sinks.front();
  fixture.train(1);
  fixture.connection->update(1);
  fixture.swap_all();
  fixture.train(2);
  fixture.connection->update(2);

  sink.rebind(0, {});
  CHECK(outcome_of_swap(fixture.staged_sinks.front()).starts_with("InputError: the wrapped sink: the layout gives"));
  CHECK(fixture.untouched());
  CHECK(sink.version() == 1);
  sink.rebind(0, sink.shards.memory(0));
  sink.on_commit = [] { throw SystemError("no"); };
  CHECK(outcome_of_swap(fixture.staged_sinks.front()) == "SystemError: no");
  CHECK(!sink.version());
  sink.on_commit = [] {};
  fixture.swap_all();
  CHECK(fixture.verdict(2) == "right");
}

TEST_CASE("a swap on another thread puts in a whole version or none") {
  StagedFixture fixture = staged_mixtral();
  std::atomic<int> swaps = 0;
  std::string faults;
  std::thread engine([&] {
    while (swaps < 20) {
      std::this_thread::yield();
      try {
        faults += fixture.sinks.front().shards.fault(fixture.staged_sinks.front().swap());
        ++swaps;
      } catch (const InputError&) {
        continue;
      }
    }
  });
  for (Version version = 1; swaps < 20; ++version) {
    fixture.stage(version);
    while (version % 2 == 0 && swaps < 20 && fixture.staged_sinks.front().staged()) std::this_thread::yield();
  }
  engine.join();
  CHECK(faults.empty());
}

TEST_CASE("staging and swapping allocate nothing") {
  const Delivery delivery = GENERATE(Delivery::shards, Delivery::tensors);
  StagedFixture fixture = staged_mixtral(delivery, GENERATE(false, true));
  fixture.train(1);
  fixture.connection->update(1);
  fixture.swap_all();
  const auto before = allocations();
  fixture.connection->update(1);
  fixture.swap_all();
  const auto after = allocations();
  CHECK(after == before);
}

TEST_CASE("an audit reads the wrapped sink, once the version is swapped in") {
  StagedFixture fixture = staged_mixtral();
  const auto audit = [&] { return outcome_of([&] { return std::to_string(fixture.connection->audit().version); }); };
  fixture.train(1);
  fixture.connection->update(1);
  CHECK_THAT(audit(), mentions("version 1 is staged, and must be swapped in before an audit"));
  fixture.swap_all();
  CHECK(audit() == "1");

  fixture.stage(2);
  // As when the next update fails in preparing, on another rank.
  for (StagedSink& staged : fixture.staged_sinks) staged.abort(Aftermath::untouched);
  CHECK_THAT(audit(), mentions("InputError: ") && mentions("version 2 was discarded before its swap"));
  fixture.stage(3);
  fixture.swap_all();
  CHECK(audit() == "3");
  fixture.sinks.back().shards.memory(0).front() ^= std::byte{1};
  CHECK_THAT(audit(), mentions("SystemError: "));
}

TEST_CASE("a part of a version is neither staged for an engine with no weights, nor swapped into it") {
  const Side side(layout_of("hf", config_of("mixtral")));
  StagedFixture fixture(side, side, {.only = {{"model.norm.weight"}}});
  fixture.train(1);
  fixture.connection->update(1);
  fixture.sinks.front().lose_weights();
  CHECK_THAT(outcome_of_swap(fixture.staged_sinks.front()), mentions("InputError: the engine has lost its weights"));
  CHECK_THAT(outcome_of([&] { return fixture.connection->update(2), ""; }), mentions("it has no weights"));
  CHECK(fixture.untouched());
}

TEST_CASE("a staged sink is refused by a connection for other tensors") {
  const Side side(layout_of("hf", config_of("mixtral")));
  Fixture fixture(side, side);
  StagedSink staged(fixture.sinks.front());
  CHECK(outcome_of([&] {
          const Connection connection(fixture.group, fixture.source_list(), {&staged},
                                      {.only = {{"model.norm.weight"}}});
          return "connected";
        }).starts_with("InputError: a StagedSink was made for all tensors, but the connection is for only 1"));
}

}  // namespace
}  // namespace reshard::test
