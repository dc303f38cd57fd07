// The option `frozen`, on every kind of job.

#include <algorithm>

#include <fmt/core.h>

#include "support/catch.h"
#include "support/job.h"
#include "support/layouts.h"
#include "support/random_layouts.h"

namespace reshard::test {
namespace {

/// Gives the sinks noise in all but the `kept` tensors.
void spoil_sinks(Fixture& fixture, const Names& kept) {
  for (TestSink& sink : fixture.sinks) {
    for (std::size_t index = 0; index < sink.shards.buffers().size(); ++index) {
      const Buffer& buffer = sink.shards.buffers()[index];
      for (const Piece& piece : buffer.pieces) {
        if (std::ranges::count(kept, piece.tensor.name) > 0 && buffer.delivery == Delivery::shards) continue;
        for_each_element(piece, [&](std::int64_t /*number*/, std::int64_t place) {
          sink.shards.memory(index)[place * size_of(buffer.dtype)] ^= std::byte{1};
        });
      }
    }
  }
}

TEST_CASE("whichever tensors of random layouts are frozen, the rest arrives and the digest is of all") {
  FOR_EACH_JOB(job);
  for (int round = 0; round < rounds(15); ++round) {
    const int seed = (round * 10 + job.processes) * 10 + static_cast<int>(job.transport);
    CAPTURE(seed);
    Random random(seed);
    const Pairing pairing = random_pairing(random, job.processes);
    Options options = job.options();
    options.bucket_bytes = random.pick({64, 256, 4096});
    options.delta = random.one_in(3);
    for (const Tensor& tensor : pairing.target.layout.tensors()) {
      if (random.one_in(2)) options.frozen.push_back(tensor.name);
    }
    CHECK(run(job, [&](const Process& process) {
            Fixture fixture(pairing.source, pairing.target, process.group);
            Connection connection = fixture.connect(options);
            fixture.train(1);
            const Report first = connection.update(1);
            spoil_sinks(fixture, options.frozen);
            const bool same_digest = connection.update(1).digest == first.digest;
            static_cast<void>(connection.audit());
            const std::string second = fixture.verdict(1);
            return fmt::format("{}, {}, {}", same_digest, second, fixture.update(connection, 2));
          }) == "true, right, right");
  }
}

TEST_CASE("frozen tensors travel again only if either side has changed them, or after a failure") {
  FOR_EACH_JOB(job);
  const Side side(Ranks{{all_of({"frozen", {1024}}), all_of({"trained", {16}})}});
  Options options = job.options();
  options.frozen = {"frozen"};
  const std::vector<std::string> moved = run_each(job, [&](const Process& process) {
    Fixture fixture(side.on({0}), side.on({1}), process.group);
    Connection connection = fixture.connect(options);
    std::string story;
    const auto update = [&](Version version) {
      const Report report = connection.update(version);
      story += fmt::format("{} {}; ", report.bytes_sent + report.bytes_received, fixture.verdict(version));
    };
    fixture.train(1);
    update(1);
    update(1);
    spoil_sinks(fixture, {});
    update(1);
    for (TestSource& source : fixture.sources) source.shards.write_weights(2);
    update(2);
    update(2);
    for (TestSink& sink : fixture.sinks) sink.on_commit = [] { throw SystemError("no"); };
    static_cast<void>(outcome_of([&] { return std::to_string(connection.update(2).bytes_sent); }));
    for (TestSink& sink : fixture.sinks) sink.on_commit = [] {};
    update(2);
    return story;
  });
  CHECK(moved.at(0) == "4160 right; 64 right; 4160 right; 4160 right; 64 right; 4160 right; ");
  CHECK(moved.at(1) == moved.at(0));
}

TEST_CASE("frozen tensors that could not be left out are refused") {
  const Side side(Ranks{{all_of({"frozen", {16}})}});
  const auto outcome = [&](const Options& options) { return outcome_of([&] { return sync(side, side, options); }); };
  CHECK_THAT(outcome({.frozen = {"frozen", "frosen"}}), mentions("InputError: the option 'frozen' names frosen"));
  CHECK_THAT(outcome({.digest = false, .frozen = {"frozen"}}), mentions("InputError: frozen tensors need the digest"));
}

}  // namespace
}  // namespace reshard::test
