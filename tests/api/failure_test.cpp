// Updates that fail, on every kind of job. run() checks that every process gets the same message.

#include <stdexcept>

#include "interface/support/fail.h"
#include "resharder/collective/collective.h"
#include "support/catch.h"
#include "support/job.h"
#include "support/layouts.h"

namespace reshard::test {
namespace {

/// Every rank sends a part of each of three tensors to every other, which takes them in groups or in place.
struct Exchange {
  explicit Exchange(const Job& given, Delivery delivery = Delivery::shards, DType dtype = DType::f32)
      : job(given), trainer(side(true, Delivery::shards, dtype)), engine(side(false, delivery, dtype)) {
    options.group_bytes = 1;
  }

  [[nodiscard]] Side side(bool sharded, Delivery delivery, DType dtype) const {
    Ranks ranks(job.processes);
    for (std::int64_t rank = 0; rank < job.processes; ++rank) {
      for (const char* name : {"a", "b", "c"}) {
        const Tensor tensor{name, {job.processes, 1000}};
        ranks[rank].push_back(sharded ? rows_of(tensor, {rank, rank + 1}, dtype) : all_of(tensor, dtype, delivery));
      }
    }
    return Side(ranks);
  }

  /// Runs a good update, one that `spoil` makes fail on process 1, and another good one.
  /// Returns the failure, what the sinks held after it, and the last verdict.
  [[nodiscard]] std::string interrupt(const std::function<void(Fixture&, Version&)>& spoil) const {
    return run(job, [&](const Process& process) {
      Fixture fixture(trainer, engine, process.group);
      Connection connection = fixture.connect(options);
      TestSource& source = fixture.sources.front();
      TestSink& sink = fixture.sinks.front();
      std::string seen = fixture.update(connection, 1) + "; ";

      Version version = 2;
      fixture.train(version);
      if (process.number == 1) spoil(fixture, version);
      seen += outcome_of([&] { return connection.update(version), "no failure"; });
      seen += sink.version() ? "; version " + std::to_string(*sink.version()) : "; incomplete";
      if (sink.version() && fixture.untouched()) seen += " untouched";

      source.claimed = trainer.layout;
      sink.claimed = engine.layout;
      source.on_acquire = sink.on_begin = sink.on_commit = [] {};
      source.on_read = [](std::size_t) {};
      sink.on_take = [](const TensorGroup&) {};
      return seen + "; " + fixture.update(connection, 2);
    });
  }

  /// Connects with options that `change` has altered on process 1.
  [[nodiscard]] std::string connect(const std::function<void(Options&)>& change) const {
    return run(job, [&](const Process& process) {
      Options own = options;
      if (process.number == 1) change(own);
      return sync(trainer, engine, own, process.group);
    });
  }

  Job job;
  Options options = job.options();
  Side trainer;
  Side engine;
};

TEST_CASE("processes that disagree on an option are refused") {
  FOR_EACH_JOB(job);
  const Exchange exchange(job);
  CHECK(exchange.connect([](Options& own) { own.bucket_bytes = 1024; }) ==
        R"(InputError: processes disagree: process 0 has "bucket size 512", but process 1 has "bucket size 1024")");
  CHECK_THAT(exchange.connect([](Options& own) { own.group_bytes = 7; }), mentions(R"(1 has "group size 7")"));
  CHECK_THAT(exchange.connect([](Options& own) { own.only = Names{"a"}; }), mentions(R"(1 has "only 1 tensors)"));
  CHECK_THAT(exchange.connect([](Options& own) {
    own.transport = own.transport == TransportChoice::network ? TransportChoice::automatic : TransportChoice::network;
  }),
             mentions(R"(1 has "transport )"));
  CHECK_THAT(exchange.connect([](Options& own) { own.threads = 0; }),
             mentions("InputError: process 1: the number of threads"));
}

TEST_CASE("processes that disagree on a layout are refused, and the group stays usable") {
  FOR_EACH_JOB(job);
  const Exchange usual(job);
  const Exchange odd(job, Delivery::shards, DType::bf16);
  const std::string side = GENERATE("source", "target");
  const std::string seen = run(job, [&](const Process& process) {
    const Exchange& own = process.number == 1 ? odd : usual;
    Fixture fixture((side == "source" ? own : usual).trainer, (side == "target" ? own : usual).engine, process.group);
    const std::string failure = outcome_of([&] { return fixture.connect(usual.options).update(1), "no failure"; });
    return failure + (fixture.untouched() ? "; untouched; " : "; written; ") +
           sync(usual.trainer, usual.engine, usual.options, process.group);
  });
  CHECK_THAT(seen, mentions("InputError: processes disagree on the " + side + " layout: process 0 has"));
  CHECK_THAT(seen, mentions("; untouched; right"));
}

TEST_CASE("a rank that is absent or there twice is refused") {
  FOR_EACH_JOB(job);
  const Exchange exchange(job);
  const auto with_trainer_on = [&](int usual, int for_process_1) {
    return run(job, [&](const Process& process) {
      return sync(exchange.trainer.on({process.number == 1 ? for_process_1 : usual}), exchange.engine, exchange.options,
                  process.group);
    });
  };
  CHECK(with_trainer_on(0, 1) == "InputError: source rank 0 is there twice, on processes 0 and 1");
  CHECK(with_trainer_on(1, 0) == "InputError: no process has a source rank");
  CHECK_THAT(run(job,
                 [&](const Process& process) {
                   return sync(exchange.trainer, exchange.engine.on({0, -1}), exchange.options, process.group);
                 }),
             mentions("InputError: no process has target rank 1 of"));
}

TEST_CASE("a missing, misshapen, unused or doubly claimed tensor is refused everywhere, before any byte moves") {
  FOR_EACH_JOB(job);
  const Buffer sound = all_of({"sound", {300}});
  const Tensor b{"b", {4, 6}};
  // The trainer is on process 0 and the engine on process 1, so no process is given both layouts.
  const auto refusal = [&](const std::vector<Buffer>& second_rank) {
    return run(job, [&](const Process& process) {
      Fixture fixture(Side(Ranks{{sound}, second_rank}).on({0}), Side(Ranks{{sound, all_of(b)}}).on({1}),
                      process.group);
      const std::string failure = outcome_of([&] { return fixture.connect(job.options()).update(1), "no failure"; });
      return fixture.untouched() ? failure : "written";
    });
  };
  CHECK(refusal({}) == "InputError: missing from the source: b");
  CHECK(refusal({rows_of(b, {0, 3})}) == "InputError: part of b is missing: no source rank holds [3:4, 0:6]");
  CHECK(refusal({all_of({"b", {6, 4}})}) == "InputError: b has shape [6, 4] in the source, but [4, 6] in the target");
  CHECK(refusal({all_of(b), all_of({"c", {1}})}) == "InputError: unused, as the target has no place for it: c");
  CHECK_THAT(refusal({rows_of(b, {0, 3}), rows_of(b, {2, 4})}), mentions("InputError: b is doubly claimed"));
}

TEST_CASE("a process that speaks another version of the protocol is refused") {
  FOR_EACH_JOB(job);
  const Exchange exchange(job);
  const std::string refusal = run(job, [&](const Process& process) {
    if (process.number != 1) return sync(exchange.trainer, exchange.engine, exchange.options, process.group);
    Collective(control_of(process.group), exchange.options.timeout).run_all("connecting\nprotocol version 0", [] {});
    return std::string("no failure");
  });
  CHECK_THAT(refusal, mentions("InputError: processes disagree: process 0 has \"protocol version "));
  CHECK_THAT(refusal, mentions("but process 1 has \"protocol version 0\""));
}

TEST_CASE("shared memory is refused between hosts") {
  FOR_EACH_JOB(job);
  Exchange exchange(job);
  exchange.options.transport = TransportChoice::shared_memory;
  CHECK_THAT(exchange.connect([](Options&) {}),
             mentions(!job.hosts.empty() ? "InputError: shared memory was asked for" : "right"));
}

TEST_CASE("a failure before streaming leaves the last version whole") {
  FOR_EACH_JOB(job);
  const Exchange exchange(job);
  const Exchange other(job, Delivery::shards, DType::bf16);
  const auto refused = [](const std::string& why) { return "right; " + why + "; version 1 untouched; right"; };

  SECTION("processes disagree on the version") {
    CHECK(exchange.interrupt([](Fixture&, Version& version) { version = 3; }) ==
          refused(R"(InputError: processes disagree: process 0 has "version 2", but process 1 has "version 3")"));
  }
  SECTION("a layout has changed") {
    CHECK(exchange.interrupt([&](Fixture& fixture, Version&) { fixture.sources[0].claimed = other.trainer.layout; }) ==
          refused("InputError: process 1: source rank 1: its layout or rank has changed since it connected"));
    CHECK(exchange.interrupt([&](Fixture& fixture, Version&) { fixture.sinks[0].claimed = other.engine.layout; }) ==
          refused("InputError: process 1: target rank 1: its layout or rank has changed since it connected"));
  }
  SECTION("memory is not of the layout's size") {
    CHECK(exchange.interrupt([](Fixture& fixture, Version&) {
      fixture.sources[0].rebind(1, fixture.sources[0].shards.memory(1).first(8));
    }) == refused("InputError: process 1: source rank 1: the layout gives b 4000 bytes, but its memory has 8"));
    for (const Delivery delivery : {Delivery::shards, Delivery::tensors}) {
      CHECK_THAT(Exchange(job, delivery).interrupt([](Fixture& fixture, Version&) { fixture.sinks[0].rebind(2, {}); }),
                 mentions("bytes, but its memory has 0; version 1 untouched; right"));
    }
  }
  SECTION("a source throws") {
    CHECK(exchange.interrupt([](Fixture& fixture, Version&) {
      fixture.sources[0].on_acquire = [] { throw std::runtime_error("out of memory"); };
    }) == refused("SystemError: process 1: source rank 1: out of memory"));
  }
  SECTION("a sink throws") {
    CHECK(exchange.interrupt([](Fixture& fixture, Version&) {
      fixture.sinks[0].on_begin = [] { throw InputError("the engine is asleep"); };
    }) == refused("InputError: process 1: target rank 1: the engine is asleep"));
  }
}

TEST_CASE("failure passed as success: the 2nd of 3 groups fails, and the version does not advance") {
  FOR_EACH_JOB(job);
  const auto spoil = [](Fixture& fixture, Version&) {
    fixture.sinks[0].on_take = [](const TensorGroup& group) {
      // Even an error of this kind is the sink's own, and does not cost the group.
      if (group.entries.front().name == "b") throw PeerError("the loader failed");
    };
  };
  CHECK(Exchange(job, Delivery::tensors).interrupt(spoil) ==
        "right; SystemError: process 1: target rank 1: the loader failed; incomplete; right");
}

TEST_CASE("failure passed as success: a source fails part-way, and no rank commits") {
  FOR_EACH_JOB(job);
  Exchange exchange(job, GENERATE(Delivery::shards, Delivery::tensors));
  exchange.trainer.on_demand = true;
  exchange.options.threads = 2;
  CHECK(exchange.interrupt([](Fixture& fixture, Version&) {
    fixture.sources[0].on_read = [](std::size_t buffer) {
      if (buffer == 1) throw SystemError("the disk failed");
    };
  }) == "right; SystemError: process 1: the disk failed; incomplete; right");
}

TEST_CASE("a commit that fails on one rank is undone on all") {
  FOR_EACH_JOB(job);
  CHECK(Exchange(job).interrupt([](Fixture& fixture, Version&) {
    fixture.sinks[0].on_commit = [] { throw PeerError("the engine's own peer is gone"); };
  }) == "right; SystemError: process 1: target rank 1: the engine's own peer is gone; incomplete; right");
}

/// Checks that every process but the `silent` one names it, and then says `afterwards`. A busy machine can make a
/// sound process miss a short deadline too, so a wrong outcome counts only if longer timeouts give one as well.
void check_named(const Job& job, int silent, const std::string& doing, const std::string& afterwards,
                 const std::function<std::string(const Process&, const Options&)>& body) {
  std::vector<std::string> outcomes;
  std::vector<std::string> expected;
  for (const double seconds : {0.05, 0.5, 10.0}) {
    Options options = job.options();
    options.group_bytes = 1;
    options.timeout = Seconds(seconds);
    outcomes = run_each(job, [&](const Process& process) { return body(process, options); });
    outcomes.erase(outcomes.begin() + silent);
    expected.assign(outcomes.size(), fmt::format("PeerError: no answer from process {} within {} s, while {}; {}",
                                                 silent, seconds, doing, afterwards));
    if (outcomes == expected) break;
  }
  CHECK(outcomes == expected);
}

TEST_CASE("hang on failure: a frozen process is named by all others, and the group is lost") {
  FOR_EACH_JOB(job);
  const std::string phase = GENERATE("connecting", "preparing", "streaming", "committing");
  // Process 0 gives the verdicts, so its silence is found in another way.
  const int frozen = job.transport == TransportChoice::network ? 0 : 1;
  const Exchange exchange(job, Delivery::tensors);
  const auto body = [&](const Process& process, const Options& options) {
    const auto stop_if = [&](const char* now) {
      if (process.number == frozen && phase == now) process.freeze();
    };
    Fixture fixture(exchange.trainer, exchange.engine, process.group);
    fixture.sources[0].on_acquire = [&] { stop_if("preparing"); };
    fixture.sinks[0].on_take = [&](const TensorGroup&) { stop_if("streaming"); };
    fixture.sinks[0].on_commit = [&] { stop_if("committing"); };
    stop_if("connecting");
    const auto update = [&] { return fixture.connect(options).update(1), "no failure"; };
    const std::string first = outcome_of(update);
    return first + (fixture.sinks[0].version() ? "; committed; " : "; ") + outcome_of(update);
  };
  check_named(job, frozen, phase == "connecting" ? phase : phase + " an update",
              "PeerError: the process group was lost to an earlier failure; make a new one", body);
}

TEST_CASE("hang on failure: a process that gives up before process 0 does is told whom that waits for") {
  FOR_EACH_JOB(job);
  if (job.processes < 3) return;
  const int frozen = GENERATE(1, 2);
  std::vector<std::string> outcomes;
  const auto is_named = [&](const std::string& outcome) {
    return outcome.starts_with(fmt::format("PeerError: no answer from process {} within", frozen));
  };
  // A busy machine may not answer within the shorter times.
  for (const double seconds : {0.2, 2.0}) {
    outcomes = run_each(job, [&](const Process& process) {
      if (process.number == frozen) return process.freeze(), std::string();
      Collective collective(control_of(process.group), Seconds(seconds));
      collective.agree("waiting", nullptr, after(Seconds(process.number == 0 ? 60 : seconds)));
      return std::string("no failure");
    });
    outcomes.erase(outcomes.begin() + frozen);
    if (std::ranges::all_of(outcomes, is_named)) break;
  }
  CAPTURE(outcomes);
  CHECK(std::ranges::all_of(outcomes, is_named));
}

TEST_CASE("failure passed as success: a process that wakes after the others have given up fails too") {
  FOR_EACH_JOB(job);
  const int late = GENERATE(0, 1);
  const bool in_commit = GENERATE(false, true);
  const Exchange exchange(job);
  Options options = job.options();
  options.timeout = Seconds(0.05);
  const auto body = [&](const Process& process) {
    Fixture fixture(exchange.trainer, exchange.engine, process.group);
    if (process.number == late) (in_commit ? fixture.sinks[0].on_commit : fixture.sinks[0].on_begin) = process.freeze;
    const std::string outcome = outcome_of([&] { return fixture.connect(options).update(1), "no failure"; });
    const bool harmed = in_commit ? fixture.sinks[0].version().has_value() : !fixture.untouched();
    return outcome.substr(0, outcome.find(':')) + (harmed ? ", but it went on" : "");
  };
  CHECK(run(job, body) == "PeerError");
}

TEST_CASE("hang on failure: a process that has gone is named, and the others keep the last version") {
  FOR_EACH_JOB(job);
  const Exchange exchange(job);
  check_named(job, 1, "preparing an update", "right", [&](const Process& process, const Options& options) {
    Fixture fixture(exchange.trainer, exchange.engine, process.group);
    Connection connection = fixture.connect(options);
    std::string first = fixture.update(connection, 1);
    if (process.number == 1) return first;
    const std::string failure = outcome_of([&] { return connection.update(2), "no failure"; });
    return failure + "; " + fixture.verdict(1);
  });
}

}  // namespace
}  // namespace reshard::test
