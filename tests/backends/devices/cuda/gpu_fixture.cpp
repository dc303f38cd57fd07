#include "tests/backends/devices/cuda/gpu_fixture.h"

#include "support/job.h"
#include "support/layouts.h"

namespace reshard::test {

GpuFixture::GpuFixture(const Side& source, const Side& target, const Node& node, Places chosen)
    : fixture(source, target, node.group),
      places(chosen),
      gpu(node.options.device ? &cuda::open_gpu(*node.options.device) : nullptr) {}

GpuFixture::~GpuFixture() {
  static_cast<void>(outcome_of([&] {
    settle();
    return "";
  }));
}

void GpuFixture::train(Version version) {
  settle();
  fixture.train(version);
  upload(version);
}

void GpuFixture::settle() {
  if (gpu != nullptr) gpu->finish(stream);
}

void GpuFixture::upload(Version version) {
  allocations_.clear();
  to_fetch_.clear();
  if (gpu == nullptr) return;
  std::size_t draw = version;
  const auto move = [&](auto& endpoints, bool are_targets) {
    for (auto& endpoint : endpoints) {
      for (std::size_t index = 0; index < endpoint.shards.buffers().size(); ++index) {
        // Every other version is aligned throughout, as real weights are.
        const Memory host = endpoint.shards.memory(index);
        endpoint.rebind(index, place(host, are_targets, version % 2 == 1 ? 3 * ++draw : 3 * ++draw + 1));
      }
    }
  };
  if (fixture.readers.empty()) move(fixture.sources, false);
  move(fixture.sinks, true);
}

Memory GpuFixture::place(Memory host, bool is_target, std::size_t draw) {
  const std::size_t where = places == Places::anywhere ? draw / 3 % 3 : 0;
  if (host.empty() || places == Places::pageable || where == 2) return host;
  const std::size_t skew = draw % 3 == 0 ? 0 : draw / 9 % 4;
  Memory placed = allocations_.emplace_back(gpu->allocate(skew + host.size())).bytes.subspan(skew);
  gpu->copy(placed.data(), host, stream);
  if (where == 1) {
    const Memory offloaded = allocations_.emplace_back(gpu->allocate_pinned(skew + host.size())).bytes.subspan(skew);
    gpu->copy(offloaded.data(), placed, stream);
    placed = offloaded;
  }
  if (is_target) to_fetch_.emplace_back(host, placed);
  return placed;
}

void GpuFixture::fetch() {
  for (const auto& [host, placed] : to_fetch_) gpu->copy(host.data(), placed, stream);
  settle();
}

std::string GpuFixture::verdict(Version version) {
  fetch();
  return fixture.verdict(version);
}

std::string GpuFixture::update(Connection& connection, Version version) {
  train(version);
  connection.update(version, stream);
  return verdict(version);
}

std::string gpu_sync(const Side& source, const Side& target, const Node& node, const Options& options,
                     GpuFixture::Places places) {
  GpuFixture fixture(source, target, node, places);
  Connection connection = fixture.fixture.connect(options);
  std::string outcome = "right";
  for (const Version version : versions_for(options)) {
    if (outcome == "right") outcome = fixture.update(connection, version);
  }
  for (const std::string& warning : connection.warnings()) outcome += "; " + warning;
  return outcome;
}

Side small_trainer(const std::string& spec) {
  return Side(layout_of(spec, config_of("mixtral"), {.dtype = DType::f32}));
}

Side small_engine(const std::string& spec) { return Side(layout_of(spec, config_of("mixtral"))); }

Side small_loader() { return Side(layout_of("hf", config_of("mixtral"), {.delivery = Delivery::tensors})); }

}  // namespace reshard::test
