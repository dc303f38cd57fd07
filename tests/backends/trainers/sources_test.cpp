// The sources that a C++ trainer makes by name.

#include <algorithm>

#include <reshard/fsdp.h>
#include <reshard/megatron.h>

#include "support/catch.h"
#include "support/layouts.h"
#include "support/scratch.h"

namespace reshard::test {
namespace {

using MakeSource = std::function<std::unique_ptr<ShardSource>(int rank, BufferLookup lookup)>;

/// Updates an engine twice from a trainer that holds its weights as `spec` says, and moves them in between.
std::string sync_from(const std::string& spec, const std::string& model, const MakeSource& make) {
  const std::string config = config_of(model);
  Fixture fixture(Side(layout_of(spec, config, {DType::f32})), Side(layout_of("hf", config, {DType::bf16})));
  std::vector<std::unique_ptr<ShardSource>> owners;
  std::vector<ShardSource*> sources;
  for (TestSource& rank : fixture.sources) {
    const auto lookup = [&shards = rank.shards](const Buffer& buffer) -> ConstMemory {
      return shards.memory(std::ranges::find(shards.buffers(), buffer.name, &Buffer::name) - shards.buffers().begin());
    };
    sources.push_back(owners.emplace_back(make(rank.rank(), lookup)).get());
  }
  Connection connection(fixture.group, sources, fixture.sink_list());
  return fixture.update(connection, 1) + ", " + fixture.update(connection, 2);
}

TEST_CASE("each trainer's source finds its buffers by name, wherever they are in each update") {
  const std::filesystem::path config = data("models/mixtral");
  CHECK(sync_from("fsdp1:shard=3,replicate=2", "mixtral", [&](int rank, BufferLookup lookup) {
          return fsdp1_source(config, {.replicate = 2, .shard = 3}, rank, std::move(lookup), DType::f32);
        }) == "right, right");
  CHECK(sync_from("fsdp2:shard=3,tp=2", "mixtral", [&](int rank, BufferLookup lookup) {
          return fsdp2_source(config, {.shard = 3, .tp = 2}, rank, std::move(lookup), DType::f32);
        }) == "right, right");
  // As in Megatron, etp is tp unless it is given.
  CHECK(sync_from("megatron:tp=2,pp=2,dp=2,ep=2,etp=2", "mixtral", [&](int rank, BufferLookup lookup) {
          return megatron_source(config, {.tp = 2, .pp = 2, .dp = 2, .ep = 2}, rank, std::move(lookup), DType::f32);
        }) == "right, right");
}

TEST_CASE("a trainer's source refuses what no such trainer could be") {
  const std::filesystem::path config = data("models/llama");
  const BufferLookup none = [](const Buffer&) { return ConstMemory(); };
  CHECK_THAT(message_of([&] { return fsdp1_source(config, {.tp = 2}, 0, none); }), mentions("no tensor parallelism"));
  CHECK_THAT(message_of([&] {
               return fsdp2_source(config, {-1, -1}, 0, none);
             }),
             mentions("from 1 to 1048576, not -1"));
  CHECK(message_of([&] { return fsdp2_source(config, {.shard = 2}, 2, none); }) ==
        "there is no rank 2 in a layout of 2");
  CHECK_THAT(message_of([&] { return fsdp2_source(config, {}, 0, none, DType::f8_e4m3); }), mentions("not F8_E4M3"));
  CHECK_THAT(message_of([&] { return megatron_source(config, {.ep = 0}, 0, none); }), mentions("not 0"));
  CHECK(message_of([&] { return megatron_source(config, {.mtp = 1}, 0, none); }) == "a llama model has no MTP layers");
}

TEST_CASE("a lookup that gives too little memory fails the update, and names the buffer") {
  const std::unique_ptr<ShardSource> source =
      fsdp2_source(data("models/llama"), {}, 0, [](const Buffer&) { return ConstMemory(); });
  const Side engine(layout_of("hf", config_of("llama")));
  Fixture fixture(engine, engine);
  Connection connection(fixture.group, {source.get()}, fixture.sink_list());
  CHECK_THAT(message_of([&] { return connection.update(1); }), mentions("the layout gives model.embed_tokens.weight"));
}

}  // namespace
}  // namespace reshard::test
