// What a transform's processes say to one another before they stream.

#include <fmt/core.h>

#include "interface/support/fail.h"
#include "interface/transport.h"
#include "support/catch.h"
#include "support/job.h"
#include "support/layouts.h"
#include "support/tampering.h"
#include "support/transformed.h"

namespace reshard::test {
namespace {

/// A matrix whose first block lies on two processes. So does its adapter, if it has one.
struct SplitMatrix {
  SplitMatrix(bool is_adapted, bool is_quantized, float addend = 0)
      : trainer(trainer_of(is_adapted, addend)), engine(engine_of(is_quantized)) {}

  static Tensor matrix() { return {"w", {256, 40}}; }

  static Side trainer_of(bool is_adapted, float addend) {
    Ranks ranks{{rows_of(matrix(), {0, 100})}, {rows_of(matrix(), {100, 256})}};
    ranks[1][0].pieces[0].addend = addend;
    if (is_adapted) {
      ranks[0].insert(ranks[0].end(), {all_of({"w.lora_B", {256, 2}}), all_of({"w.lora_scale", {}})});
      ranks[1].push_back(all_of({"w.lora_A", {2, 40}}));
    }
    return Side(ranks);
  }

  static Side engine_of(bool is_quantized) {
    const Ranks quantized(2, {all_of(matrix(), DType::f8_e4m3), all_of({"w_scale_inv", {2, 1}})});
    return Side(is_quantized ? quantized : Ranks(2, {all_of(matrix())}));
  }

  /// Runs an update that fails, and then, after `mend`, one that should not.
  [[nodiscard]] std::string fail_once(Fixture& fixture, const std::function<void()>& mend) const {
    Connection connection = fixture.connect(job.options());
    reference.train(fixture);
    const std::string failure = outcome_of([&] { return connection.update(1), "committed"; });
    const bool untouched = fixture.untouched();
    mend();
    connection.update(1);
    return fmt::format("{}; untouched: {}; then {}", failure, untouched, reference.verdict(fixture));
  }

  Job job{2, TransportChoice::network};
  Side trainer;
  Side engine;
  Transformed reference{trainer, engine, 1};
};

TEST_CASE("an update takes three agreements, and one more each to merge and to quantise, but none to add") {
  const auto [is_adapted, is_quantized, agreements] =
      GENERATE(table<bool, bool, int>({{false, false, 3}, {false, true, 4}, {true, false, 4}, {true, true, 5}}));
  const float addend = GENERATE(0.0F, 1.0F);
  const SplitMatrix split(is_adapted, is_quantized, addend);
  // Every process but the first sends one message in each agreement.
  int messages = 0;
  Tampering counting{.on_message = [&](std::string&) { return ++messages > 0; }};
  CHECK(run(split.job, [&](const Process& process) {
          Fixture fixture(split.trainer, split.engine,
                          process.number == 1 ? tampered_with(process.group, counting) : process.group);
          Connection connection = fixture.connect(split.job.options());
          split.reference.train(fixture);
          if (process.number == 1) messages = 0;
          connection.update(1);
          return split.reference.verdict(fixture);
        }) == "right");
  CHECK(messages == agreements);
}

TEST_CASE("factors or maxima that change on their way fail the update everywhere, before a byte is written") {
  const auto [is_adapted, is_quantized, tensor] = GENERATE(table<bool, bool, std::string>(
      {{false, true, "w (maxima)"}, {true, false, "w.lora_A"}, {true, true, "w.lora_A"}}));
  const SplitMatrix split(is_adapted, is_quantized);
  Tampering tampering;
  tampering.on_bucket = [&](Memory bucket) {
    if (tampering.buckets.size() == 1) bucket[kHeaderBytes] ^= std::byte{1};
    return true;
  };
  const std::string outcome = run(split.job, [&](const Process& process) {
    Fixture fixture(split.trainer, split.engine,
                    process.number == 1 ? tampered_with(process.group, tampering) : process.group);
    return split.fail_once(fixture, [] {});
  });
  CHECK_THAT(outcome, mentions("SystemError: " + tensor + " did not reach") && mentions("untouched: true; then right"));
}

TEST_CASE("a buffer that one process cannot read for a transform fails the update everywhere, with its own reason") {
  // The second process has the matrix, whose maxima it must find, and then a factor.
  const std::size_t unreadable = GENERATE(0, 1);
  SplitMatrix split(true, true);
  split.trainer.on_demand = true;
  CHECK(run(split.job, [&](const Process& process) {
          Fixture fixture(split.trainer, split.engine, process.group);
          fixture.sources.front().on_read = [&](std::size_t buffer) {
            if (process.number == 1 && buffer == unreadable) fail("the file is gone");
          };
          return split.fail_once(fixture, [&] { fixture.sources.front().on_read = [](std::size_t) {}; });
        }) == "InputError: process 1: the file is gone; untouched: true; then right");
}

}  // namespace
}  // namespace reshard::test
