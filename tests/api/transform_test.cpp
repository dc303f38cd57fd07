// Updates that dequantise, merge LoRA or quantise, on every kind of job.

#include <cstring>

#include <fmt/core.h>

#include "interface/layout/view.h"
#include "support/allocations.h"
#include "support/catch.h"
#include "support/job.h"
#include "support/layouts.h"
#include "support/random_layouts.h"
#include "support/transformed.h"

namespace reshard::test {
namespace {

Tensor wide_matrix() { return {"w", {256, 40}}; }

/// Its first block lies on two ranks, and its second on one of them.
Side straddling_trainer() {
  return Side(Ranks{{rows_of(wide_matrix(), {0, 100}, DType::f32)}, {rows_of(wide_matrix(), {100, 256}, DType::f32)}});
}

Side fp8_engine(std::int64_t cut = 128) {
  const Tensor scales{"w_scale_inv", {2, 1}};
  return Side(Ranks{{rows_of(wide_matrix(), {0, cut}, DType::f8_e4m3), rows_of(scales, {0, 1})},
                    {rows_of(wide_matrix(), {cut, 256}, DType::f8_e4m3), rows_of(scales, {1, 2})}});
}

std::string transform_once(Fixture& fixture, Connection& connection, const Transformed& reference) {
  reference.train(fixture);
  connection.update(reference.version());
  return reference.verdict(fixture);
}

std::string refusal_of(const Side& source, const Side& target) {
  return outcome_of([&] {
    Fixture fixture(source, target);
    static_cast<void>(fixture.connect());
    return "connected";
  });
}

TEST_CASE("random layouts are dequantised, merged and quantised into random layouts") {
  FOR_EACH_JOB(job);
  for (int round = 0; round < rounds(12); ++round) {
    const int seed = (round * 10 + job.processes) * 10 + static_cast<int>(job.transport);
    CAPTURE(seed);
    Random random(seed);
    const Pairing pairing = random_transformed_pairing(random, job.processes);
    Options options = job.options();
    options.bucket_bytes = random.pick<std::optional<std::int64_t>>({256, 1000, 4096, std::nullopt});
    options.group_bytes = random.pick({1, 3000, 1 << 20});
    options.threads = random.between(1, 3);
    options.delta = random.one_in(3);
    options.power_of_two_scales = random.one_in(3);
    if (random.one_in(2)) options.frozen = {"m1", "norm"};
    std::vector<Transformed> versions;
    for (const Version version : versions_for(options)) {
      versions.emplace_back(pairing.source, pairing.target, version, options.power_of_two_scales);
    }
    CHECK(run(job, [&](const Process& process) {
            Fixture fixture(pairing.source, pairing.target, process.group);
            Connection connection = fixture.connect(options);
            std::string verdict = "right";
            for (const Transformed& reference : versions) {
              if (verdict == "right") verdict = transform_once(fixture, connection, reference);
            }
            // This one leaves out what is frozen.
            connection.update(versions.back().version());
            return verdict + ", " + versions.back().verdict(fixture);
          }) == "right, right");
  }
}

TEST_CASE("a value that cannot be quantised fails the update everywhere, before a byte is written") {
  FOR_EACH_JOB(job);
  const Side trainer = straddling_trainer();
  const Side engine = fp8_engine();
  const Transformed reference(trainer, engine, 1);
  // The last is finite, until it is rounded to bf16.
  for (const std::uint32_t bits : {0x7fc00000U, 0xff800000U, 0x7f7fffffU}) {
    const std::string outcome = run(job, [&](const Process& process) {
      Fixture fixture(trainer, engine, process.group);
      Connection connection = fixture.connect(job.options());
      reference.train(fixture);
      for (TestSource& source : fixture.sources) {
        if (source.rank() == 1) std::memcpy(source.shards.memory(0).data(), &bits, sizeof(bits));
      }
      const std::string failure = outcome_of([&] { return std::to_string(connection.update(1).bytes_sent); });
      const bool untouched = fixture.untouched();
      return fmt::format("{}; untouched: {}; then {}", failure, untouched,
                         transform_once(fixture, connection, reference));
    });
    CHECK_THAT(outcome, mentions("InputError: "));
    CHECK_THAT(outcome,
               mentions(fmt::format("w cannot be quantised: it has {} within [100:128, 0:40]; untouched: true; "
                                    "then right",
                                    bits == 0x7fc00000U ? "a NaN" : "an infinity")));
  }
}

TEST_CASE("what cannot have an addend or be transformed is refused by name") {
  const auto holding = [](const View& view) { return Side(Ranks{{view.as_buffer("b", DType::f32)}}); };
  const View norm({"norm", {4}});
  CHECK_THAT(refusal_of(holding(norm), holding(norm.with_addend(1))),
             mentions("InputError: the target holds norm less a constant"));
  CHECK_THAT(refusal_of(holding(norm.with_addend(1)), holding(norm.with_addend(1))), mentions("only a source may"));
  const View cube({"cube", {2, 2, 2}});
  CHECK_THAT(refusal_of(holding(cube.with_addend(1)), holding(cube)),
             mentions("cube has an addend, so it may have at most two axes"));
  const View wide(wide_matrix());
  CHECK_THAT(refusal_of(holding(View::concat({wide.every(0, 2, 0), wide.every(0, 2, 1)}, 0)), fp8_engine()),
             mentions("the source interleaves w, so it cannot be quantised"));
}

TEST_CASE("of all maxima, only those of a straddling block travel") {
  FOR_EACH_JOB(job);
  const Side trainer = straddling_trainer().on({0, 1});
  const Side engine = fp8_engine().on({0, 1});
  const std::vector<std::string> sent = run_each(job, [&](const Process& process) {
    Fixture fixture(trainer, engine, process.group);
    Connection connection = fixture.connect(job.options());
    fixture.train(1);
    return std::to_string(connection.update(1).bytes_sent);
  });
  // Each sends one maximum, padded to 64 bytes, and the second also 28 rows of 40 bytes, padded likewise.
  CHECK(sent.at(0) == "64");
  CHECK(sent.at(1) == std::to_string(64 + 1152));
}

TEST_CASE("a matrix in the option 'only' needs its scales there too") {
  Ranks offered = straddling_trainer().ranks;
  offered[0].push_back(all_of({"other", {3}}));
  const Side engine = fp8_engine();
  const Side trainer(offered);
  Fixture fixture(trainer, engine);
  CHECK_THAT(message_of([&] { return fixture.connect({.only = Names{"w"}}); }), mentions("needs w_scale_inv too"));
  Connection connection = fixture.connect({.only = Names{"w", "w_scale_inv"}});
  CHECK(transform_once(fixture, connection, Transformed(trainer, engine, 1)) == "right");
}

TEST_CASE("the option 'only' may name a matrix that is dequantised, merged and quantised again") {
  const Side trainer(
      Ranks{{all_of(wide_matrix(), DType::f8_e4m3), all_of({"w_scale_inv", {2, 1}}), all_of({"w.lora_A", {2, 40}}),
             all_of({"w.lora_B", {256, 2}}), all_of({"w.lora_scale", {}})}});
  const Side engine = fp8_engine();
  Fixture fixture(trainer, engine);
  Connection connection = fixture.connect({.only = Names{"w", "w_scale_inv"}});
  CHECK(transform_once(fixture, connection, Transformed(trainer, engine, 1)) == "right");
}

TEST_CASE("a matrix with no elements is quantised beside another") {
  const Tensor empty{"empty", {0, 40}};
  Ranks offered = straddling_trainer().ranks;
  offered[0].insert(offered[0].begin(), all_of(empty));
  Ranks wanted = fp8_engine().ranks;
  wanted[0].insert(wanted[0].end(), {all_of(empty, DType::f8_e4m3), all_of({"empty_scale_inv", {0, 1}})});
  const Side trainer(offered);
  const Side engine(wanted);
  Fixture fixture(trainer, engine);
  Connection connection = fixture.connect();
  CHECK(transform_once(fixture, connection, Transformed(trainer, engine, 1)) == "right");
}

TEST_CASE("merging and quantising allocate nothing in an update") {
  Ranks offered = straddling_trainer().ranks;
  offered[0].push_back(all_of({"w.lora_A", {2, 40}}));
  offered[1].insert(offered[1].end(), {all_of({"w.lora_B", {256, 2}}), all_of({"w.lora_scale", {}})});
  Fixture fixture(Side(offered), fp8_engine());
  Connection connection = fixture.connect({.threads = 2});
  fixture.train(1);
  connection.update(1);
  const std::int64_t before = allocations();
  connection.update(2);
  const std::int64_t after = allocations();
  CHECK(after == before);
}

TEST_CASE("what cannot be transformed is refused by name") {
  const Buffer matrix = all_of(wide_matrix());
  const Buffer a = all_of({"w.lora_A", {2, 40}});
  const Buffer scale = all_of({"w.lora_scale", {}});
  const Side plain(Ranks{{matrix}});
  CHECK_THAT(refusal_of(plain, fp8_engine(192)), mentions("rank 0 holds [0:192, 0:40] of w, which splits a block"));
  CHECK_THAT(refusal_of(plain, Side(Ranks{{all_of(wide_matrix(), DType::f8_e4m3)}})),
             mentions("w is F32 in the source and F8_E4M3 in the target"));
  CHECK_THAT(refusal_of(Side(Ranks{{all_of(wide_matrix(), DType::f8_e4m3), all_of({"w_scale_inv", {4, 1}})}}), plain),
             mentions("w_scale_inv has shape [4, 1], but blocks of 128 x 128"));
  CHECK_THAT(refusal_of(Side(Ranks{{matrix}, {all_of(wide_matrix(), DType::i32)}}), fp8_engine()),
             mentions("the source holds w as both F32 and I32"));
  CHECK_THAT(refusal_of(Side(Ranks{{matrix, a, scale}}), plain), mentions("the adapter of w lacks w.lora_B"));
  CHECK_THAT(refusal_of(Side(Ranks{{matrix, a, scale, all_of({"w.lora_B", {255, 2}})}}), plain),
             mentions("w has shape [256, 40], but its adapter is [255, 2] times [2, 40]"));
  CHECK_THAT(refusal_of(Side(Ranks{{matrix, all_of({"v.lora_A", {2, 40}})}}), plain),
             mentions("no place for it: v.lora_A"));
}

}  // namespace
}  // namespace reshard::test
