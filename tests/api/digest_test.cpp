// What the digest catches in an update, and an audit after one.

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <stdexcept>

#include <fmt/core.h>

#include "interface/transport.h"
#include "support/catch.h"
#include "support/job.h"
#include "support/layouts.h"
#include "support/random_layouts.h"
#include "support/reference_digest.h"
#include "support/tampering.h"

namespace reshard::test {
namespace {

const Tensor kFirst{"first", {4, 1024}};
const Tensor kSecond{"second", {4, 1024}};

/// Process 0 sends two tensors, in one bucket for each, to two engine ranks that hold both.
struct Broadcast {
  Job job{3, TransportChoice::network};
  std::vector<Buffer> held{all_of(kFirst, DType::bf16), all_of(kSecond, DType::bf16)};
  Side trainer = Side(Ranks{held}).on({0});
  Side engine = Side(Ranks{held, held}).on({1, 2});
};

TEST_CASE("a report's digest is the model's, whatever the layouts, and an audit agrees") {
  FOR_EACH_JOB(job);
  int with_digest = 0;
  for (int seed = 0; seed < 20; ++seed) {
    CAPTURE(seed);
    Random random(100 * job.processes + seed);
    const Pairing pairing = random_pairing(random, job.processes);
    Options options = job.options();
    options.only = pairing.only;
    options.compare_replicas = true;
    const std::string digest = run(job, [&](const Process& process) {
      Fixture fixture(pairing.source, pairing.target, process.group);
      Connection connection = fixture.connect(options);
      fixture.train(seed);
      const Report report = connection.update(seed);
      if (connection.audit().version != seed) return std::string("the audit has another version");
      return report.digest ? to_string(*report.digest) : "none";
    });
    if (digest == "none") continue;
    ++with_digest;
    CHECK(digest == to_string(reference_digest(pairing.target.layout, seed, pairing.only)));
  }
  CHECK(with_digest >= 10);
}

TEST_CASE("a target whose pieces overlap has a digest if some of them tile the tensor") {
  const Side trainer(Ranks{{all_of(kFirst)}});
  const auto digest_for = [&](const Ranks& engine) {
    Fixture fixture(trainer, Side(engine));
    fixture.train(1);
    return fixture.connect().update(1).digest;
  };
  CHECK(digest_for({{rows_of(kFirst, {0, 1})}, {all_of(kFirst)}}) == reference_digest(trainer.layout, 1));
  CHECK_FALSE(digest_for({{rows_of(kFirst, {0, 3})}, {rows_of(kFirst, {1, 4})}}));
}

TEST_CASE("data that is damaged on its way is not committed, and the error names the tensor and the rank") {
  using Spoil = std::function<void(Memory payload, const Bytes& earlier)>;
  const auto [fault, spoil] = GENERATE(table<std::string, Spoil>({
      {"one bit", [](Memory bytes, const Bytes&) { bytes[777] ^= std::byte{0x80}; }},
      {"two elements swapped", [](Memory bytes, const Bytes&) { std::swap_ranges(&bytes[0], &bytes[2], &bytes[2]); }},
      {"two rows swapped", [](Memory bytes, const Bytes&) { std::swap_ranges(&bytes[0], &bytes[2048], &bytes[2048]); }},
      {"shifted", [](Memory bytes, const Bytes&) { std::rotate(bytes.begin(), bytes.begin() + 2, bytes.end()); }},
      {"doubled", [](Memory bytes, const Bytes&) { std::copy(&bytes[0], &bytes[2048], &bytes[2048]); }},
      {"missing", [](Memory bytes, const Bytes&) { std::ranges::fill(bytes.last(64), std::byte{0}); }},
      {"stale", [](Memory bytes,
                   const Bytes& earlier) { std::copy(earlier.begin() + kHeaderBytes, earlier.end(), bytes.begin()); }},
  }));
  CAPTURE(fault);
  const Broadcast broadcast;
  Options options = broadcast.job.options();
  options.bucket_bytes = 8192;
  options.digest = GENERATE(true, false);

  // Each update sends four buckets. The last is the second tensor's, to engine rank 1.
  Tampering tampering;
  tampering.on_bucket = [&, spoil = spoil](Memory bucket) {
    if (tampering.buckets.size() == 8) spoil(bucket.subspan(kHeaderBytes), tampering.buckets[3]);
    return true;
  };
  const std::vector<std::string> seen = run_each(broadcast.job, [&](const Process& process) {
    Fixture fixture(broadcast.trainer, broadcast.engine,
                    process.number == 0 ? tampered_with(process.group, tampering) : process.group);
    Connection connection = fixture.connect(options);
    std::string text = fixture.update(connection, 1) + "; ";
    text += outcome_of([&] { return fixture.update(connection, 2); });
    if (std::ranges::any_of(fixture.sinks, [](const TestSink& sink) { return sink.version().has_value(); }))
      text += "; committed";
    return text + "; " + fixture.update(connection, 2);
  });
  if (!options.digest) {
    CHECK_THAT(seen[2], mentions("of second is wrong; committed"));
    return;
  }
  CHECK(seen == std::vector(3, seen.front()));
  CHECK_THAT(seen.front(), mentions("right; SystemError: second did not reach target rank 1 as it was sent"));
  CHECK(seen.front().ends_with(" when written; right"));
}

TEST_CASE("a bucket in an encoding that is not in use is refused, even with no digest") {
  using Encoding = BucketHeader::Encoding;
  const Encoding encoding = GENERATE(Encoding::base, Encoding::changes, Encoding{9});
  const Job job{2, TransportChoice::network};
  const Side side(Ranks{{all_of(kFirst)}});
  Options options = job.options();
  options.digest = false;
  options.timeout = std::chrono::seconds(1);
  Tampering tampering;
  tampering.on_bucket = [&](Memory bucket) {
    std::memcpy(&bucket[offsetof(BucketHeader, encoding)], &encoding, sizeof(encoding));
    return true;
  };
  const std::vector<std::string> seen = run_each(job, [&](const Process& process) {
    Fixture fixture(side.on({1}), side.on({0}),
                    process.number == 1 ? tampered_with(process.group, tampering) : process.group);
    Connection connection = fixture.connect(options);
    return outcome_of([&] { return fixture.update(connection, 1); });
  });
  CHECK_THAT(seen[0], mentions("PeerError") && mentions("which this connection does not use"));
}

TEST_CASE("replicas in the source are compared on request, before any byte moves") {
  FOR_EACH_JOB(job);
  const Side both(Ranks(job.processes, {all_of(kFirst), all_of(kSecond)}));
  Options options = job.options();
  options.compare_replicas = true;
  const int odd = GENERATE_COPY(0, job.processes - 1);
  const std::string seen = run(job, [&](const Process& process) {
    Fixture fixture(both, both, process.group);
    Connection connection = fixture.connect(options);
    fixture.train(1);
    if (process.number == odd) fixture.sources.front().shards.memory(1)[4000] ^= std::byte{1};
    std::string text = outcome_of([&] { return connection.update(1), "no failure"; });
    text += fixture.untouched() ? "; untouched; " : "; written; ";
    return text + fixture.update(connection, 1);
  });
  CHECK(seen == fmt::format("InputError: the replicas of second differ, between second on source rank 0 and second on "
                            "source rank {}; untouched; right",
                            std::max(odd, 1)));
}

TEST_CASE("an audit finds a change to any byte of an engine's memory") {
  const Tensor small{"small", {3, 5}};
  const Buffer padded{"padded", DType::bf16, {20}, {{small, whole(small.shape), 2, {1, 3}}}, {{0, 2}, {17, 20}}};
  Fixture fixture(Side(Ranks{{all_of(small)}}), Side(Ranks{{all_of(small)}, {padded}}));
  Connection connection = fixture.connect();
  const auto audit = [&] { return outcome_of([&] { return std::to_string(connection.audit().bytes); }); };
  CHECK_THAT(audit(), mentions("InputError: there is nothing to audit"));
  REQUIRE(fixture.update(connection, 7) == "right");
  CHECK(audit() == "100");

  const Memory memory = fixture.sinks[1].shards.memory(0);
  for (std::size_t at = 0; at < memory.size(); ++at) {
    CAPTURE(at);
    memory[at] ^= std::byte{0x80};
    CHECK_THAT(audit(), mentions(at < 4 || at >= 34 ? "SystemError: the padding of padded on target rank 1"
                                                    : "SystemError: small has changed in padded on target rank 1"));
    memory[at] ^= std::byte{0x80};
  }
  CHECK(audit() == "100");

  fixture.sinks[0].on_commit = [] { throw std::runtime_error("no"); };
  CHECK_THROWS(connection.update(8));
  CHECK_THAT(audit(), mentions("InputError: there is nothing to audit"));
}

TEST_CASE("an audit says what it did not read") {
  const Broadcast broadcast;
  const Side side(Ranks{broadcast.held});
  Fixture fixture(side, side);
  Connection connection = fixture.connect({.only = Names{"first"}});
  REQUIRE(fixture.update(connection, 1) == "right");
  CHECK(connection.audit().skipped == Names{"second"});
  fixture.sinks[0].rebind(0, {});
  CHECK(connection.audit().skipped == Names{"first", "second"});

  Connection blind = fixture.connect({.digest = false});
  fixture.train(2);
  CHECK_FALSE(blind.update(2).digest);
  CHECK_THROWS_WITH(blind.audit(), mentions("an audit needs the digest"));
}

TEST_CASE("an engine without weights is refused an update of only some") {
  const Broadcast broadcast;
  const Side side(Ranks{broadcast.held});
  Fixture fixture(side, side);
  fixture.sinks[0].lose_weights();
  Connection partial = fixture.connect({.only = Names{"first"}});
  fixture.train(1);
  CHECK_THROWS_WITH(partial.update(1), mentions("target rank 0: it has no weights"));
  CHECK(fixture.untouched());

  fixture.connect({.only = Names{"first", "second"}}).update(1);
  partial.update(2);
  CHECK(fixture.sinks[0].version() == 2);

  fixture.sinks[0].on_commit = [] { throw std::runtime_error("no"); };
  CHECK_THROWS_AS(partial.update(3), SystemError);
  fixture.sinks[0].on_commit = [] {};
  CHECK_THROWS_WITH(partial.update(3), mentions("it has no weights"));
  fixture.sinks[0].trust_weights();
  CHECK(!fixture.sinks[0].version());
  partial.update(3);
  CHECK(fixture.sinks[0].version() == 3);
}

}  // namespace
}  // namespace reshard::test
