// The emitter's ordering, on a device that is as late and disorderly as Device allows.

#include <map>
#include <stdexcept>

#include "api/connect/bootstrap.h"
#include "backends/devices/cpu/cpu_device.h"
#include "backends/transports/transport_set.h"
#include "resharder/update/update_runner.h"
#include "support/catch.h"
#include "support/job.h"
#include "support/layouts.h"
#include "support/random_layouts.h"

namespace reshard::test {
namespace {

/// Like a GPU, it takes no help. A batch neither reads nor writes until it has been asked about a random number of
/// times, and so much of an emitter's haste shows in the bytes, whatever the clock does.
class LateDevice final : public Device {
 public:
  LateDevice(std::uint64_t seed, int most_polls) : random_(seed), most_polls_(most_polls) {}

  [[nodiscard]] int lanes() const override { return 4; }

  void launch(const Batch& batch, int event) override {
    if (!pending_.try_emplace(event, batch, now_ + random_.between(1, most_polls_)).second) {
      throw std::logic_error("an event is reused before it has finished");
    }
  }

  [[nodiscard]] bool finished(int event) override {
    ++now_;
    std::erase_if(pending_, [&](const auto& entry) {
      if (entry.second.second > now_) return false;
      cpu_.launch(entry.second.first, 0);
      cpu_.drain();
      return true;
    });
    return !pending_.contains(event);
  }

  bool help() override { return false; }

  /// Drops what is left, so that only batches that were waited for count.
  void drain() noexcept override { pending_.clear(); }

  [[nodiscard]] std::exception_ptr take_failure() noexcept override { return cpu_.take_failure(); }
  [[nodiscard]] Memory open_workspace(std::int64_t bytes, std::span<const ComputedBuffer> computed) override {
    return cpu_.open_workspace(bytes, computed);
  }
  void find_maxima(std::span<const Location> buffers) override { cpu_.find_maxima(buffers); }

 private:
  Random random_;
  int most_polls_;
  std::int64_t now_ = 0;
  std::map<int, std::pair<Batch, std::int64_t>> pending_;
  CpuDevice cpu_{1};
};

/// What sync() does through a Connection, but on `device`.
std::string sync_on(Device& device, const Pairing& pairing, const Options& options, const ProcessGroup& group) {
  Fixture fixture(pairing.source, pairing.target, group);
  fixture.only = pairing.only;
  Collective collective(control_of(group), options.timeout);
  Endpoints endpoints{fixture.source_list(), fixture.sink_list()};
  const Topology topology = bootstrap(collective, endpoints);
  const Schedule schedule = make_schedule(Planner(topology.source, topology.target, topology.placement, pairing.only),
                                          group.process(), {options.bucket_bytes.value(), options.group_bytes});
  const TransportSet transports(collective, options,
                                {topology.epoch, topology.placement.host, topology.gpus, 1, {&schedule}});
  UpdateRunner runner(schedule, std::move(endpoints), transports.channels(), device, collective);
  std::string verdicts;
  for (const Version version : {1, 2}) {
    fixture.train(version);
    runner.update(version);
    verdicts += fixture.verdict(version) + ";";
  }
  return verdicts;
}

TEST_CASE("early completion: on a late device, done means that the last bucket has landed") {
  FOR_EACH_JOB(job);
  for (int seed = 0; seed < 25; ++seed) {
    CAPTURE(seed);
    Random random(seed);
    const Pairing pairing = random_pairing(random, job.processes);
    Options options = job.options();
    options.group_bytes = random.pick({1, 1000});
    CHECK(run(job, [&](const Process& process) {
            LateDevice device(seed * 10 + process.number, 20);
            return sync_on(device, pairing, options, process.group);
          }) == "right;right;");
  }
}

/// Runs one batch of an update twice, or not at all.
class CarelessDevice final : public Device {
 public:
  explicit CarelessDevice(int times) : times_(times) {}

  [[nodiscard]] int lanes() const override { return 1; }
  void launch(const Batch& batch, int event) override {
    for (int left = std::exchange(times_, 1); left > 0; --left) {
      cpu_.launch(batch, event);
      cpu_.drain();
    }
  }
  [[nodiscard]] bool finished(int /*event*/) override { return true; }
  bool help() override { return false; }
  void drain() noexcept override {}
  [[nodiscard]] std::exception_ptr take_failure() noexcept override { return cpu_.take_failure(); }
  [[nodiscard]] Memory open_workspace(std::int64_t bytes, std::span<const ComputedBuffer> computed) override {
    return cpu_.open_workspace(bytes, computed);
  }
  void find_maxima(std::span<const Location> buffers) override { cpu_.find_maxima(buffers); }

 private:
  int times_;
  CpuDevice cpu_{1};
};

TEST_CASE("a copy that a device leaves out or repeats is noticed, though no bucket carries it") {
  const Side side(Ranks{{all_of({"a", {100}})}});
  const int times = GENERATE(0, 2);
  CarelessDevice device(times);
  CHECK_THROWS_WITH(sync_on(device, {side, side, {}}, Job().options(), ProcessGroup::alone()),
                    fmt::format("{} elements of a were written for target rank 0, and not 100", 100 * times));
}

TEST_CASE("early buffer reuse: no bucket is refilled until its slowest reader has finished") {
  FOR_EACH_JOB(job);
  // Far more buckets than any ring has slots, and every process but the first reads each of them.
  const std::vector held{all_of({"a", {20'000}})};
  const Pairing pairing{Side(Ranks{held}), Side(Ranks(job.processes, held)), {}};
  for (int slow = 1; slow < job.processes; ++slow) {
    CAPTURE(slow);
    CHECK(run(job, [&](const Process& process) {
            LateDevice device(0, process.number == slow ? 100 : 1);
            return sync_on(device, pairing, job.options(), process.group);
          }) == "right;right;");
  }
}

}  // namespace
}  // namespace reshard::test
