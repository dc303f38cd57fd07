// A transport that the product does not know, put in front of its list.

#include <array>
#include <atomic>

#include <fmt/ranges.h>

#include "api/connect/bootstrap.h"
#include "backends/devices/cpu/cpu_device.h"
#include "backends/transports/transport_set.h"
#include "support/catch.h"
#include "support/job.h"
#include "support/layouts.h"

namespace reshard::test {
namespace {

constexpr int kThreadProcesses = 3;

/// What one process has sent to another. They are threads, so the reader can look at it.
struct Outbox {
  std::array<ConstMemory, kMaxSlots> buckets;
  std::atomic<std::size_t> sent = 0;
  std::atomic<std::size_t> released = 0;
};
using Outboxes = std::array<Outbox, kThreadProcesses>;

struct PointerTransport final : Transport {
  void send(int peer, int slot, ConstMemory bucket) override {
    Outbox& box = (*own)[peer];
    outgoing[peer][slot] = box.sent;
    box.buckets[box.sent % kMaxSlots] = bucket;
    ++box.sent;
  }
  bool released(int peer, int slot) override { return (*own)[peer].released > outgoing[peer][slot]; }
  void expect(int peer, int slot, std::size_t /*bytes*/) override { incoming[slot] = expected[peer]++; }
  ConstMemory arrived(int peer, int slot) override {
    return from[peer]->sent > incoming[slot] ? from[peer]->buckets[incoming[slot] % kMaxSlots] : ConstMemory();
  }
  void release(int peer, int /*slot*/) override { ++from[peer]->released; }

  Outboxes* own = nullptr;
  std::array<Outbox*, kThreadProcesses> from{};
  std::array<std::array<std::size_t, kMaxSlots>, kThreadProcesses> outgoing{};
  std::array<std::size_t, kThreadProcesses> expected{};
  std::array<std::size_t, kMaxSlots> incoming{};
};

/// Each process offers the place of its outboxes. `decide` may refuse peers, or throw.
class PointerFactory final : public TransportFactory {
 public:
  PointerFactory(TransportContext& context, std::span<Outboxes> memory, std::function<Refusals()> decide)
      : TransportFactory(context), memory_(memory), decide_(std::move(decide)) {}

  [[nodiscard]] std::string_view name() const override { return "pointers"; }
  [[nodiscard]] bool reaches(int /*peer*/) const override { return true; }
  std::string offer(std::span<const int> /*peers*/) override { return std::to_string(place()); }

  OpenedTransport open(std::span<const int> peers, std::span<const std::string> offers) override {
    const auto transport = std::make_shared<PointerTransport>();
    transport->own = &memory_[place()];
    for (const int peer : peers) transport->from[peer] = &memory_[std::stoi(offers[peer])][context_.control.process()];
    return {transport, decide_()};
  }

 private:
  [[nodiscard]] int place() const { return (context_.control.process() + 1) % kThreadProcesses; }

  std::span<Outboxes> memory_;
  std::function<Refusals()> decide_;
};

/// Process 0 updates processes 1 and 2, and the last of them does as it will `decide`.
std::vector<std::string> update_with_pointers(const std::function<Refusals()>& decide) {
  const Job job{kThreadProcesses};
  const std::vector held{all_of({"a", {5000}})};
  std::array<Outboxes, kThreadProcesses> memory;
  return run_each(job, [&](const Process& process) {
    Fixture fixture(Side(Ranks{held}).on({0}), Side(Ranks(2, held)).on({1, 2}), process.group);
    const Options options = job.options();
    Collective collective(control_of(process.group), options.timeout);
    Endpoints endpoints{fixture.source_list(), fixture.sink_list()};
    const Topology topology = bootstrap(collective, endpoints);
    const Schedule schedule = make_schedule(Planner(topology.source, topology.target, topology.placement),
                                            process.number, {options.bucket_bytes.value(), options.group_bytes});
    const auto list = [&](TransportContext& context, cuda::Ring* gpu_ring) {
      TransportList factories = list_transports(context, gpu_ring);
      const auto own_decision = [&] { return process.number == 2 ? decide() : Refusals(); };
      factories.insert(factories.begin(), std::make_unique<PointerFactory>(context, memory, own_decision));
      return factories;
    };
    const TransportSet transports(collective, options,
                                  {topology.epoch, topology.placement.host, topology.gpus, 1, {&schedule}}, list);
    CpuDevice device(1);
    fixture.train(1);
    UpdateRunner(schedule, std::move(endpoints), transports.channels(), device, collective).update(1);
    return fmt::format("{} by {}; {}", fixture.verdict(1), fmt::join(transports.names(), " and "),
                       fmt::join(transports.warnings(), ""));
  });
}

TEST_CASE("a factory of one's own carries the buckets of the peers that it reaches") {
  CHECK(update_with_pointers([] { return Refusals(); }) == Names(kThreadProcesses, "right by pointers; "));
}

TEST_CASE("if one end refuses a transport, both take the next and say why") {
  const auto warning = [](int peer) {
    return fmt::format("pointers does not reach process {}, so buckets go by another transport, which is slower: no",
                       peer);
  };
  CHECK(update_with_pointers([] {
          return Refusals{{0, "no"}};
        }) == Names{"right by pointers and shared memory; " + warning(2), "right by pointers; ",
                    "right by shared memory; " + warning(0)});
}

TEST_CASE("a factory that throws on one process fails them all") {
  CHECK(update_with_pointers([]() -> Refusals { throw SystemError("no adapter"); }) ==
        Names(kThreadProcesses, "SystemError: process 2: no adapter"));
}

}  // namespace
}  // namespace reshard::test
