// Updates that would otherwise commit wrong weights, and those that run out of memory.

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <system_error>

#include <reshard/staged.h>

#include "support/catch.h"
#include "support/job.h"
#include "support/layouts.h"

namespace reshard::test {
namespace {

void put_float(Memory memory, std::int64_t element, float value) {
  std::memcpy(&memory[element * sizeof(value)], &value, sizeof(value));
}

std::string outcome_of_update(Connection& connection, Version version = 1) {
  return outcome_of([&] { return connection.update(version), "committed"; });
}

TEST_CASE("an overflow is named on every process, no sink commits, and the connection goes on") {
  FOR_EACH_JOB(job);
  const Delivery delivery = GENERATE(Delivery::shards, Delivery::tensors);
  const std::string way = GENERATE("plain", "no digest", "delta", "on demand");
  CAPTURE(way);
  // Only the pieces tell which tensor an element of the flat buffer is of.
  const Tensor first{"first", {4, 50}};
  const Tensor second{"second", {6, 50}};
  const Buffer flat{"flat", DType::f32, {400}, {{first, {{0, 4}, {0, 50}}, 0}, {second, {{2, 6}, {0, 50}}, 200}}};
  Side trainer(Ranks{{rows_of(second, {0, 2})}, {flat}});
  trainer.on_demand = way == "on demand";
  const Side engine(Ranks{{all_of(first, DType::f16, delivery), all_of(second, DType::f16, delivery)}});
  Options options = job.options();
  options.digest = way != "no digest";
  options.delta = way == "delta";
  CHECK_THAT(
      run(job,
          [&](const Process& process) {
            Fixture fixture(trainer, engine, process.group);
            Connection connection = fixture.connect(options);
            std::string seen = fixture.update(connection, 1) + "; ";
            for (TestSource& source : fixture.sources) {
              if (source.rank() == 1) put_float(source.shards.memory(0), 257, -1e5F);
            }
            seen += outcome_of_update(connection, 2);
            for (const TestSink& sink : fixture.sinks) seen += sink.version() ? " and committed" : "";
            return seen + "; " + fixture.update(connection, 3);
          }),
      mentions("right; InputError: ") && mentions("second[3, 7] is too large for F16") && mentions("fp32; right"));
}

TEST_CASE("a merged or dequantised value overflows only if all that it is made from is finite") {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  const DType to = GENERATE(DType::f16, DType::bf16, DType::f32);
  const bool is_quantized = GENERATE(false, true);
  const float factor = GENERATE_COPY(1.0F, 1e5F, 3e38F, kInfinity, std::nanf(""));
  CAPTURE(to_string(to), is_quantized, factor);
  const Tensor matrix{"w", {3, 40}};
  const Side trainer(is_quantized ? Ranks{{all_of(matrix, DType::f8_e4m3), all_of({"w_scale_inv", {1, 1}})}}
                                  : Ranks{{all_of(matrix), all_of({"w.lora_scale", {}}), all_of({"w.lora_A", {1, 40}}),
                                           all_of({"w.lora_B", {3, 1}})}});
  const Side engine(Ranks{{all_of(matrix, to)}});
  Fixture fixture(trainer, engine);
  Connection connection = fixture.connect();
  // Element [2, 5] is twice the factor, and the others are zero times it.
  Shards& shards = fixture.sources.front().shards;
  for (const Memory memory : shards.memory()) std::ranges::fill(memory, std::byte{0});
  put_float(shards.memory(1), 0, factor);
  if (is_quantized) {
    shards.memory(0)[85] = std::byte{0x40};
  } else {
    put_float(shards.memory(2), 5, 2);
    put_float(shards.memory(3), 2, 1);
  }
  const bool overflows = factor == 3e38F || (factor == 1e5F && to == DType::f16);
  CHECK_THAT(outcome_of_update(connection), mentions(overflows ? "InputError: w[2, 5] is too large" : "committed"));
}

/// Two matrices on each side, and an engine's third buffer that holds the first again.
struct Aliases {
  Side trainer{Ranks{{all_of({"a", {8, 8}}), all_of({"b", {8, 8}})}}};
  Side engine{
      Ranks{{trainer.ranks[0][0], trainer.ranks[0][1], {"head", DType::f32, {8, 8}, trainer.ranks[0][0].pieces}}}};
  Fixture fixture{trainer, engine};
  TestSink& sink = fixture.sinks.front();
  Bytes room = Bytes(512);
};

TEST_CASE("buffers that come to overlap are refused before a byte is written") {
  Aliases with;
  Connection connection = with.fixture.connect();
  CHECK(with.fixture.update(connection, 1) == "right");
  with.fixture.train(2);
  const Memory room(with.room);
  const Memory trained = with.fixture.sources.front().shards.memory(0);
  const auto outcome = [&](Memory a, Memory b, Memory head) {
    for (std::size_t index = 0; const Memory memory : {a, b, head}) with.sink.rebind(index++, memory);
    return outcome_of_update(connection, 2);
  };
  const Memory apart = with.sink.shards.memory(2);
  for (const std::size_t shift : {0, 4, 252}) {
    // A refusal holds, though nothing has moved since.
    for (int attempt = 0; attempt < 2; ++attempt) {
      CHECK_THAT(outcome(room.first(256), room.subspan(shift, 256), apart),
                 mentions("InputError: a of target rank 0 and b of target rank 0 share memory"));
    }
  }
  CHECK_THAT(outcome(room.first(256), apart, room.subspan(32, 256)), mentions("a of target rank 0 and head of"));
  CHECK_THAT(outcome(room.first(256), trained, apart), mentions("a of source rank 0 and b of target rank 0"));
  CHECK((with.sink.version() == 1 && with.fixture.untouched() && with.room == Bytes(512)));

  // Neighbours, a tie, and an engine that serves the trainer's own tensor.
  CHECK(outcome(room.first(256), room.last(256), room.first(256)) == "committed");
  CHECK(std::ranges::equal(room.first(256), trained));
  CHECK(outcome(trained, room.last(256), apart) == "committed");
}

TEST_CASE("a swap is refused if the engine's buffers overlap, unless they are tied") {
  Aliases with;
  const Options options{.threads = 1, .delta = GENERATE(false, true)};
  StagedSink staged(with.sink, options);
  Connection connection(with.fixture.group, with.fixture.source_list(), {&staged}, options);
  with.fixture.train(1);
  connection.update(1);
  with.sink.rebind(1, with.sink.shards.memory(0));
  CHECK_THAT(message_of([&] { return staged.swap(); }), mentions("a of the engine and b of the engine share memory"));
  CHECK(with.fixture.untouched());
  with.sink.rebind(1, with.sink.shards.memory(1));
  with.sink.rebind(2, with.sink.shards.memory(0));
  CHECK(staged.swap() == 1);
  CHECK(std::ranges::equal(with.sink.shards.memory(0), with.fixture.sources.front().shards.memory(0)));
}

TEST_CASE("a shortage of memory or of threads is explained") {
  Aliases with;
  Connection connection = with.fixture.connect();
  with.sink.on_begin = [] { throw std::bad_alloc(); };
  CHECK_THAT(outcome_of_update(connection), mentions("SystemError: target rank 0: out of memory; "));
  with.sink.on_begin = [] { throw std::system_error(EAGAIN, std::generic_category()); };
  CHECK_THAT(outcome_of_update(connection), mentions("cannot start a thread") && mentions("ulimit -u"));
  with.sink.on_begin = [] { throw std::system_error(EMFILE, std::generic_category()); };
  CHECK_THAT(outcome_of_update(connection), mentions("ulimit -n"));
}

}  // namespace
}  // namespace reshard::test
