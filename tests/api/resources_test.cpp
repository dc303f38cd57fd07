// What a connection takes from its process.

#include <filesystem>
#include <fstream>

#include <sys/socket.h>

#include "interface/support/fail.h"
#include "support/allocations.h"
#include "support/catch.h"
#include "support/job.h"
#include "support/layouts.h"

namespace reshard::test {
namespace {

/// MPI opens and closes these as it sees fit.
bool is_tcp_socket(int descriptor) {
  int domain = AF_UNIX;
  socklen_t length = sizeof(domain);
  return ::getsockopt(descriptor, SOL_SOCKET, SO_DOMAIN, &domain, &length) == 0 && domain != AF_UNIX;
}

/// Descriptors, and mappings of shared memory. Other mappings come and go with the allocator.
std::int64_t handles() {
  std::int64_t count = 0;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    count += is_tcp_socket(std::stoi(entry.path().filename())) ? 0 : 1;
  }
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) count += line.find("memfd:") != std::string::npos ? 1 : 0;
  return count;
}

/// What a count was at each point of a connection's life.
struct Readings {
  std::int64_t idle = 0;
  std::int64_t connected = 0;
  std::int64_t updated = 0;
  std::int64_t closed = 0;
};

/// Reads `count` around 100 updates, and returns what `describe` makes of that, which must be the same everywhere.
std::string over_100_updates(const Job& job, Delivery delivery, std::int64_t (*count)(),
                             std::string (*describe)(const Readings&)) {
  constexpr Version kUpdates = 100;
  const std::string config = config_of("mixtral");
  const Side trainer(layout_of("fsdp2:shard=4", config, {.dtype = DType::f32}));
  const Side engine(layout_of(delivery == Delivery::shards ? "vllm:tp=2" : "hf", config, {.delivery = delivery}));
  Options options = job.options();
  options.bucket_bytes = options.group_bytes = 4096;
  options.threads = 2;

  return run(job, [&](const Process& process) {
    // Processes that are threads share their counts, so each reads while all others stand still.
    const auto read = [&] {
      std::int64_t reading = 0;
      for (int turn = 0; turn <= job.processes; ++turn) {
        process.barrier();
        if (turn == process.number) reading = count();
      }
      return reading;
    };
    Fixture fixture(trainer, engine, process.group);
    fixture.train(kUpdates);
    Readings readings{.idle = read()};
    {
      Connection connection = fixture.connect(options);
      readings.connected = read();
      for (Version version = 1; version <= kUpdates; ++version) connection.update(version);
      readings.updated = read();
    }
    readings.closed = read();
    return fixture.verdict(kUpdates) + "; " + describe(readings);
  });
}

TEST_CASE("an update allocates nothing once connected, not even the first") {
  FOR_EACH_JOB(job);
  const auto describe = [](const Readings& readings) {
    return fmt::format("{} to connect, {} to update", readings.connected > readings.idle ? "some" : "none",
                       readings.updated - readings.connected);
  };
  CHECK(over_100_updates(job, GENERATE(Delivery::shards, Delivery::tensors), allocations, describe) ==
        "right; some to connect, 0 to update");
}

TEST_CASE("leaked IPC handles: they stay level over 100 updates, and go with the connection") {
  FOR_EACH_JOB(job);
  const auto describe = [](const Readings& readings) {
    return fmt::format("{:+} in updates; {:+} left", readings.updated - readings.connected,
                       readings.closed - readings.idle);
  };
  CHECK(over_100_updates(job, Delivery::shards, handles, describe) == "right; +0 in updates; +0 left");
}

/// Holds no memory: its weights are whatever the buckets held.
class NullEndpoint final : public ReadableSource, public Sink {
 public:
  explicit NullEndpoint(Layout layout) : layout_(std::move(layout)) {}

  [[nodiscard]] const Layout& layout() const override { return layout_; }
  [[nodiscard]] int rank() const override { return 0; }
  void read(std::size_t /*buffer*/, std::int64_t /*offset*/, Memory /*into*/) const override {}
  [[nodiscard]] std::span<const Memory> begin(Version /*version*/) override { return {}; }
  void take(const TensorGroup& /*group*/) override {}
  void commit(Version /*version*/) override {}
  void abort(Aftermath /*aftermath*/) noexcept override {}

 private:
  Layout layout_;
};

TEST_CASE("by default a process needs at most 64 MiB, for a model that is larger") {
  FOR_EACH_JOB(job);
  Ranks ranks(1);
  for (int number = 0; number < 10; ++number) {
    ranks[0].push_back(all_of({std::to_string(number), {4 << 20}}, DType::bf16, Delivery::tensors));
  }
  CHECK(run(job, [&](const Process& process) {
          NullEndpoint hollow{Layout(ranks)};
          Connection connection(process.group, std::vector<ShardSource*>(process.number == 0 ? 1 : 0, &hollow),
                                std::vector<Sink*>(process.number == 1 ? 1 : 0, &hollow), {.transport = job.transport});
          const std::int64_t bytes = connection.update(1).working_bytes;
          return bytes <= 64 << 20 ? "within" : std::to_string(bytes);
        }) == "within");
}

}  // namespace
}  // namespace reshard::test
