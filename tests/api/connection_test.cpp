// A connection in one process.

#include <cmath>
#include <cstring>
#include <fstream>

#include "backends/transports/shm/shm_transport.h"
#include "interface/support/host.h"
#include "support/catch.h"
#include "support/layouts.h"
#include "support/random_layouts.h"

namespace reshard::test {
namespace {

Side one_tensor(Delivery delivery = Delivery::shards) {
  return Side(Ranks{{all_of({"a", {8}}, DType::f32, delivery)}});
}

TEST_CASE("random layouts arrive as random layouts in one process") {
  for (int seed = 0; seed < rounds(300); ++seed) {
    CAPTURE(seed);
    Random random(seed);
    const Pairing pairing = random_pairing(random, 1);
    CHECK(
        sync(pairing.source, pairing.target,
             {.group_bytes = random.pick({1, 500, 1 << 20}), .threads = random.between(1, 3), .only = pairing.only}) ==
        "right");
  }
}

TEST_CASE("options out of range are refused") {
  const auto refusal = [](const Options& options) {
    return message_of([&] { return sync(one_tensor(), one_tensor(), options); });
  };
  CHECK(refusal({.bucket_bytes = 63}) == "the bucket size must be from 64 to 1073741824 bytes, not 63");
  CHECK_THAT(refusal({.bucket_bytes = (1 << 30) + 1}), mentions("the bucket size"));
  CHECK_THAT(refusal({.group_bytes = 0}), mentions("the group size"));
  CHECK_THAT(refusal({.threads = 257}), mentions("the number of threads"));
  CHECK_THAT(refusal({.only = Names{}}), mentions("'only' names no tensor"));
  for (const double seconds : {0.0, -1.0, 1e300, std::nan("")}) {
    CHECK_THAT(refusal({.timeout = Seconds(seconds)}), mentions("the timeout"));
  }
}

TEST_CASE("wrong lists of ranks are refused") {
  const Side two(Ranks(2, one_tensor().ranks[0]));
  Fixture fixture(two, two);
  const auto refusal = [&](const std::vector<ShardSource*>& sources) {
    return message_of([&] { Connection(fixture.group, sources, fixture.sink_list()).update(1); });
  };
  MemorySource beyond(two.layout, 2, {});
  MemorySource stranger(one_tensor().layout, 0, {});
  MemorySource without_memory(two.layout, 0, {});
  ShardSource* second = &fixture.sources[1];
  CHECK(refusal({nullptr}) == "a source rank is a null pointer");
  CHECK(refusal({&beyond}) == "there is no source rank 2 in a layout of 2");
  CHECK(refusal({second, &stranger}) == "source ranks 0 and 1 disagree on the layout");
  CHECK(refusal({second, second}) == "source rank 1 is there twice, on processes 0 and 0");
  CHECK(refusal({second, &without_memory}) == "source rank 0: it gave memory for 0 buffers, but its layout has 1");
  CHECK(fixture.untouched());
}

TEST_CASE("a sink that asks for groups must take them") {
  struct Forgetful final : MemorySink {
    using MemorySink::MemorySink;
    std::span<const Memory> begin(Version /*version*/) override { return {}; }
    void take(const TensorGroup& group) override { Sink::take(group); }  // NOLINT(bugprone-parent-virtual-call)
  } sink(one_tensor(Delivery::tensors).layout, 0, {});
  Fixture fixture(one_tensor(), one_tensor());
  CHECK_THAT(message_of([&] { Connection(fixture.group, fixture.source_list(), {&sink}).update(1); }),
             mentions("does not override take()"));
}

TEST_CASE("blanket cast: an fp32 router bias arrives exactly in a bf16 model") {
  const std::string config = config_of("deepseek_v3_lite");
  const Side trainer(layout_of("hf", config, {.dtype = DType::f32}));
  Fixture fixture(trainer, Side(layout_of("vllm", config, {.dtype = DType::bf16})));
  const auto bias = [](Shards& shards) {
    std::size_t index = 0;
    while (!shards.buffers().at(index).name.ends_with("e_score_correction_bias")) ++index;
    return shards.memory(index).data();
  };
  const float sent = 1 + 0x1p-10F;
  float received = 0;
  std::memcpy(bias(fixture.sources[0].shards), &sent, sizeof(sent));
  fixture.connect().update(1);
  std::memcpy(&received, bias(fixture.sinks[0].shards), sizeof(received));
  CHECK(received == sent);
}

TEST_CASE("fused parts separated: MLA's two down projections share a group, however small") {
  const std::string config = config_of("deepseek_v3");
  Fixture fixture(Side(layout_of("fsdp2:shard=2", config)),
                  Side(layout_of("hf", config, {.delivery = Delivery::tensors})));
  std::vector<Names> pairs;
  fixture.sinks[0].on_take = [&](const TensorGroup& group) {
    if (group.entries.size() > 1)
      pairs.push_back({std::string(group.entries[0].name), std::string(group.entries[1].name)});
  };
  Connection connection = fixture.connect({.bucket_bytes = 64, .group_bytes = 1});
  CHECK(fixture.update(connection, 1) == "right");
  REQUIRE(pairs.size() == 3);
  CHECK(pairs[2] ==
        Names{"model.layers.2.self_attn.q_a_proj.weight", "model.layers.2.self_attn.kv_a_proj_with_mqa.weight"});
}

TEST_CASE("buffers that belong together share a group, though another rank has one between them") {
  const auto grouped = [](const char* name) { return all_of({name, {8}}, DType::f32, Delivery::tensors); };
  Buffer second = grouped("second");
  second.with_previous = true;
  const Side trainer(Ranks{{grouped("first"), grouped("other"), second}});
  const Side engine(Ranks{{grouped("first"), grouped("other")}, {grouped("first"), second}});
  CHECK(sync(trainer, engine, {.group_bytes = 1}) == "right");
}

TEST_CASE("the address space stays level over 100 updates") {
  // Unlike a count of allocations, this also shows memory that does not come from operator new.
  const auto pages = [] {
    std::int64_t count = 0;
    std::ifstream("/proc/self/statm") >> count;
    return count;
  };
  Fixture fixture(one_tensor(), one_tensor(Delivery::tensors));
  Connection connection = fixture.connect({.threads = 1});
  CHECK(fixture.update(connection, 1) == "right");
  REQUIRE(pages() > 0);
  const std::int64_t before = pages();
  for (Version version = 2; version <= 101; ++version) connection.update(version);
  CHECK(pages() - before < 100);
}

TEST_CASE("sharing memory has a deadline") {
  shm::ShmTransport eager(0, 2, 64);
  const shm::ShmTransport silent(1, 2, 64);
  const auto join = [&] { eager.join(std::array{1}, Names{eager.address(), silent.address()}, after(Seconds(0.01))); };
  CHECK(message_of<PeerError>(join) == "timed out sharing memory with process 1");
}

TEST_CASE("processes that are bound to the same cores get a thread each") {
  const std::vector<std::vector<int>> everyones(3, {0, 1});
  CHECK(fair_share(everyones[0], everyones) == 1);
  CHECK(fair_share({}, everyones) == 1);
}

}  // namespace
}  // namespace reshard::test
