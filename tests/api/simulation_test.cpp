// Updates with one fault each, at a random step of the protocol. RESHARD_FAULTS sets how many.

#include <array>
#include <atomic>
#include <cstdlib>
#include <map>
#include <numeric>
#include <thread>

#include "interface/support/deadline.h"
#include "support/catch.h"
#include "support/job.h"
#include "support/random_layouts.h"
#include "support/tampering.h"

namespace reshard::test {
namespace {

enum class Fault { drop, delay, corruption, death };
constexpr std::array kFaultNames{"drop", "delay", "corruption", "death"};

struct Death {};

/// Strikes at one of the messages and buckets that a process sends.
class FaultInjector {
 public:
  FaultInjector(Fault fault, std::uint64_t seed, Seconds timeout) : fault_(fault), random_(seed), timeout_(timeout) {
    tampering.on_message = [this](std::string& message) { return pass(std::as_writable_bytes(std::span(message))); };
    tampering.on_bucket = [this](Memory bucket) { return pass(bucket); };
  }

  /// The steps between two calls of this are an update's. The next update is struck at one of as many.
  void count_steps() { steps_ = 0; }
  void aim() { aim_ = steps_ + random_.between(0, steps_ - 1); }
  [[nodiscard]] bool has_struck() const { return steps_ > aim_; }

  Tampering tampering;

 private:
  bool pass(Memory bytes) {
    const int step = steps_++;
    if (fault_ == Fault::death && step >= aim_) throw Death();
    if (step != aim_) return true;
    if (fault_ == Fault::delay) std::this_thread::sleep_for(timeout_ * random_.between(0, 30) / 10);
    if (fault_ == Fault::corruption)
      bytes[random_.between(0, std::ssize(bytes) - 1)] ^= std::byte(random_.between(1, 255));
    return fault_ != Fault::drop;
  }

  Fault fault_;
  Random random_;
  Seconds timeout_;
  int steps_ = 0;
  int aim_ = std::numeric_limits<int>::max();
};

/// One trainer and one engine, whose memory outlives their connections.
class Scenario {
 public:
  explicit Scenario(int seed)
      : random_(seed),
        job_{random_.between(2, 4), TransportChoice::network},
        pairing_(random_pairing(random_, job_.processes)) {
    options_.group_bytes = random_.pick({1, 1000});
    options_.only = pairing_.only;
    options_.delta = random_.one_in(3);
    if (options_.delta) next_ = kNearlySettled + 1;
    if (random_.one_in(2)) {
      job_.hosts.resize(job_.processes);
      std::iota(job_.hosts.begin(), job_.hosts.end(), 0);
    }
    fixtures_.resize(job_.processes);
  }

  /// Updates to one version, and then to the next with `fault`. Returns false if a busy machine missed the short
  /// deadline before the fault could strike.
  bool strike(Fault fault, Seconds timeout) {
    const int victim = random_.between(0, job_.processes - 1);
    FaultInjector injector(fault, random_.bits(), timeout);
    Options options = options_;
    options.timeout = timeout;
    committed_ = false;
    std::atomic<int> ready = 0;
    const std::vector<std::string> outcomes = run_each(job_, [&](const Process& process) -> std::string {
      const bool is_victim = process.number == victim;
      Fixture& fixture = fixtures_[process.number].emplace(
          pairing_.source, pairing_.target,
          is_victim ? tampered_with(process.group, injector.tampering) : process.group);
      Connection connection = fixture.connect(options);
      if (is_victim) injector.count_steps();
      fixture.train(next_ - 1);
      connection.update(next_ - 1);
      ++ready;
      if (is_victim) injector.aim();
      for (TestSource& source : fixture.sources) source.shards.write_weights(next_);
      for (TestSink& sink : fixture.sinks) sink.on_commit = [&] { committed_ = true; };
      try {
        connection.update(next_);
      } catch (const Death&) {
        return "dead";
      }
      return "done";
    });
    failed_ = std::ranges::count(outcomes, "done") < job_.processes;
    return ready == job_.processes && injector.has_struck();
  }

  [[nodiscard]] bool failed() const { return failed_; }

  /// A sink that names a version holds it, and none has been told to commit unless all hold the new one.
  [[nodiscard]] std::string wrong_commit() const {
    for (const std::optional<Fixture>& fixture : fixtures_) {
      for (const TestSink& sink : fixture->sinks) {
        for (const std::optional<Version> version :
             {sink.version(), committed_ ? std::optional<Version>(next_) : std::nullopt}) {
          if (std::string fault = version ? sink.shards.fault(*version, pairing_.only) : ""; !fault.empty())
            return fault;
        }
        if (!failed_ && sink.version() != next_) return "an update succeeded without a commit";
      }
    }
    return {};
  }

  /// Sends that again, over a new group, into the same sinks.
  [[nodiscard]] std::string retry() {
    return run(job_, [&](const Process& process) {
      Fixture& fixture = *fixtures_[process.number];
      fixture.group = process.group;
      // What an update of only some tensors has left incomplete, the same update mends.
      for (TestSink& sink : fixture.sinks) {
        if (pairing_.only) sink.trust_weights();
      }
      fixture.connect(options_).update(next_);
      return fixture.verdict(next_);
    });
  }

 private:
  Random random_;
  Job job_;
  Pairing pairing_;
  Options options_ = job_.options();
  Version next_ = 2;
  std::deque<std::optional<Fixture>> fixtures_;
  std::atomic<bool> committed_ = false;
  bool failed_ = false;
};

TEST_CASE("no fault leads to a wrong commit or a hang, and a retry succeeds", "[faults]") {
  const char* wanted = std::getenv("RESHARD_FAULTS");  // NOLINT(concurrency-mt-unsafe)
  const int updates = wanted == nullptr ? 80 : std::stoi(wanted);
  std::map<std::string, int> outcomes;
  for (int seed = 0; seed < updates; ++seed) {
    CAPTURE(seed);
    Scenario scenario(seed);
    Seconds timeout = std::chrono::milliseconds(15);
    while (!scenario.strike(static_cast<Fault>(seed % 4), timeout)) {
      timeout *= 2;
      REQUIRE(timeout < std::chrono::seconds(30));
    }
    REQUIRE(scenario.wrong_commit() == "");
    REQUIRE(scenario.retry() == "right");
    ++outcomes[fmt::format("{}, {}", kFaultNames[seed % 4], scenario.failed() ? "failed" : "committed")];
  }
  for (const char* fault : kFaultNames) CHECK(outcomes.contains(fmt::format("{}, failed", fault)));
  if (wanted == nullptr) return;
  for (const auto& [outcome, count] : outcomes) fmt::print("{}: {}\n", outcome, count);
}

}  // namespace
}  // namespace reshard::test
