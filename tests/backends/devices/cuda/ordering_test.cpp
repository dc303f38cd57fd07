// Each wait is needed, and the simulator can tell: with any one of them made to pass at once, an update goes wrong.

#include "support/catch.h"
#include "tests/backends/devices/cuda/gpu_fixture.h"

namespace reshard::test {
namespace {

struct Wait {
  std::string lie;
  std::string what;
  NodeSpecs node_specs;
  bool groups = false;
  bool digest = false;  ///< Reading the partial digests back waits for much else too, so most cases do without.
  GpuFixture::Places places = GpuFixture::Places::device;
  bool closes = false;  ///< At once, which frees the groups' memory.
};

std::string update_with(const Wait& wait, const std::string& lie, int seed) {
  const Side trainer = small_trainer().on({0});
  const Side engine =
      (wait.groups ? small_loader() : small_engine()).on({static_cast<int>(wait.node_specs.size()) - 1});
  const auto body = [&](const Node& node) {
    GpuFixture fixture(trainer, engine, node, wait.places);
    Options options = node.options;
    options.group_bytes = 2000;
    options.digest = wait.digest;
    std::optional<Connection> connection = fixture.fixture.connect(options);
    fixture.train(1);
    simulator_lie(lie);
    connection->update(1);
    simulator_lie("");
    if (wait.closes) connection.reset();
    return fixture.verdict(1);
  };
  return run_on(wait.node_specs, body, seed);
}

TEST_CASE("an update goes wrong without any one of its waits", "[simulated]") {
  const NodeSpecs alone{{}};
  const NodeSpecs ipc{{}, {}};
  const NodeSpecs staged{{}, {1, {}}};
  const NodeSpecs nccl{{}, {1, 1}};
  const std::vector<Wait> waits{
      {"query caller", "for the caller's stream, before anything is read", alone},
      {"hold upload", "for the buffers' addresses, before a launch", ipc},
      {"query local", "for a local copy, before its group is taken", alone, true},
      {"query pack", "for a pack, before the bucket is sent", ipc},
      {"query unpack", "for an unpack, before the bucket is released", ipc},
      {"query bounce", "for a bounce buffer's launch, before it is unloaded or filled again", alone, false, false,
       GpuFixture::Places::pageable},
      {"hold taken", "for a sink's reads, before their group is overwritten", alone, true},
      {"query taken", "for a sink's reads of its last group, before the update returns", alone, true, false,
       GpuFixture::Places::device, true},
      {"query digests", "for the partial digests, before they are added up", alone, false, true},
      {"query download", "for a bucket to reach the host, before it is handed on", staged},
      {"progress", "for an NCCL call to take effect, before the next", nccl},
      {"query nccl", "for an NCCL group, before its buckets are used", nccl},
  };
  for (const Wait& wait : waits) {
    INFO("the wait " << wait.what);
    CHECK(update_with(wait, "", 1) == "right");
    // A race can be won, but not every time.
    std::string outcome = "right";
    for (int seed = 1; seed <= 30 && outcome == "right"; ++seed) outcome = update_with(wait, wait.lie, seed);
    CHECK_THAT(outcome,
               mentions("is wrong") || mentions("were written") || mentions("out of turn") || mentions("status 70"));
  }
}

}  // namespace
}  // namespace reshard::test
