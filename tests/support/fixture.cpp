#include "support/fixture.h"

#include <algorithm>
#include <stdexcept>

#include <fmt/core.h>

namespace reshard::test {
namespace {

bool hosts(const ProcessGroup& group, const Side& side, int rank) {
  const int process = side.processes.empty() ? rank % group.processes() : side.processes[rank % side.processes.size()];
  return process == group.process();
}

template <class Endpoint>
void rebind_all(Endpoint& endpoint) {
  for (std::size_t index = 0; index < endpoint.shards.buffers().size(); ++index) {
    endpoint.rebind(index, endpoint.shards.memory(index));
  }
}

void promise(bool kept, const char* what) {
  if (!kept) throw std::logic_error(what);
}

}  // namespace

Side::Side(Ranks buffers) : layout(buffers), ranks(std::move(buffers)) {}

Side::Side(const Layout& described) : layout(described) {
  for (int rank = 0; rank < layout.ranks(); ++rank) ranks.push_back(layout.buffers(rank));
}

Side Side::on(std::vector<int> hosts) const {
  Side placed = *this;
  placed.processes = std::move(hosts);
  return placed;
}

TestSource::TestSource(const Side& side, int rank)
    : MemorySource(side.layout, rank, std::vector<ConstMemory>(side.ranks[rank].size())),
      shards(side.ranks[rank]),
      claimed(side.layout) {
  rebind_all(*this);
}

std::span<const ConstMemory> TestSource::acquire(Version version) {
  on_acquire();
  ++holds;
  return MemorySource::acquire(version);
}

void OnDemand::read(std::size_t buffer, std::int64_t offset, Memory into) const {
  source_.on_read(buffer);
  const Memory memory = source_.shards.memory(buffer);
  promise(offset >= 0 && offset + into.size() <= memory.size(), "a read leaves its buffer");
  std::ranges::copy(memory.subspan(offset, into.size()), into.begin());
}

TestSink::TestSink(const Side& side, int rank)
    : MemorySink(side.layout, rank, std::vector<Memory>(side.ranks[rank].size())),
      shards(side.ranks[rank]),
      claimed(side.layout) {
  rebind_all(*this);
}

std::span<const Memory> TestSink::begin(Version version) {
  on_begin();
  next_ = 0;
  return MemorySink::begin(version);
}

void TestSink::take(const TensorGroup& group) {
  promise(!group.entries.empty(), "a group is empty");
  const std::size_t first = group.entries.front().index;
  promise(first == 0 || first != next_ || !shards.buffers().at(first).with_previous, "a group parts a pair of buffers");
  for (const auto& [name, dtype, shape, index, bytes] : group.entries) {
    const Buffer& buffer = shards.buffers().at(index);
    promise(index >= std::exchange(next_, index + 1), "buffers come out of order");
    promise(buffer.delivery == Delivery::tensors, "a buffer that is written in place is in a group");
    promise(name == buffer.name && dtype == buffer.dtype && std::ranges::equal(shape, buffer.shape), "a wrong entry");
    promise(reinterpret_cast<std::uintptr_t>(bytes.data()) % 64 == 0, "an entry is misaligned");
    promise(group.flat.begin() <= bytes.begin() && bytes.end() <= group.flat.end(), "an entry is outside its group");
  }
  on_take(group);
  MemorySink::take(group);
}

void TestSink::commit(Version version) {
  on_commit();
  MemorySink::commit(version);
}

Fixture::Fixture(const Side& source, const Side& target, const ProcessGroup& processes) : group(processes) {
  for (int rank = 0; rank < source.layout.ranks(); ++rank) {
    if (!hosts(group, source, rank)) continue;
    sources.emplace_back(source, rank);
    if (source.on_demand) readers.emplace_back(sources.back());
  }
  for (int rank = 0; rank < target.layout.ranks(); ++rank) {
    if (hosts(group, target, rank)) sinks.emplace_back(target, rank);
  }
}

std::vector<ShardSource*> Fixture::source_list() {
  std::vector<ShardSource*> list;
  for (OnDemand& reader : readers) list.push_back(&reader);
  if (!list.empty()) return list;
  for (TestSource& source : sources) list.push_back(&source);
  return list;
}

std::vector<Sink*> Fixture::sink_list() {
  std::vector<Sink*> list;
  for (TestSink& sink : sinks) list.push_back(&sink);
  return list;
}

Connection Fixture::connect(const Options& options) {
  only = options.only;
  return {group, source_list(), sink_list(), options};
}

void Fixture::train(Version version) {
  // Kernels take one path where elements are aligned, and another where they are not.
  const std::size_t skew = version % 2 == 0 ? 3 : 8;
  for (TestSource& source : sources) {
    source.shards.scramble(skew);
    source.shards.write_weights(version);
    rebind_all(source);
  }
  for (TestSink& sink : sinks) {
    sink.shards.scramble(skew);
    rebind_all(sink);
  }
}

std::string Fixture::verdict(Version version) const {
  for (const TestSource& source : sources) {
    if (source.holds != 0) return fmt::format("source rank {} is still held", source.rank());
  }
  for (const TestSink& sink : sinks) {
    const std::string fault = sink.version() == version ? sink.shards.fault(version, only) : "not committed";
    if (!fault.empty()) return fmt::format("version {} of target rank {}: {}", version, sink.rank(), fault);
  }
  return "right";
}

std::string Fixture::update(Connection& connection, Version version) {
  train(version);
  connection.update(version);
  return verdict(version);
}

bool Fixture::untouched() const {
  return std::ranges::all_of(sinks, [](const TestSink& sink) { return sink.shards.untouched(); });
}

std::string sync(const Side& source, const Side& target, const Options& options, const ProcessGroup& group) {
  Fixture fixture(source, target, group);
  Connection connection = fixture.connect(options);
  std::string verdict = "right";
  for (const Version version : versions_for(options)) {
    if (verdict == "right") verdict = fixture.update(connection, version);
  }
  return verdict;
}

std::vector<Version> versions_for(const Options& options) {
  if (!options.delta) return {1, 2};
  return {1, kNearlySettled, kNearlySettled + 1, kNearlySettled + 2};
}

}  // namespace reshard::test
