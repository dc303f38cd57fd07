// What a connection takes from its process. The processes are threads, so the counts cover them all.

#include <barrier>
#include <filesystem>
#include <fstream>

#include "api/allocations.h"
#include "support/catch.h"
#include "support/job.h"
#include "support/layouts.h"

namespace reshard::test {
namespace {

/// Descriptors, and mappings of shared memory. Other mappings come and go with the allocator.
std::string handles() {
  const auto descriptors = std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
  int mappings = 0;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) mappings += line.find("memfd:") != std::string::npos;
  return std::to_string(descriptors) + " descriptors, " + std::to_string(mappings) + " mappings";
}

/// The size of the address space, which also shows memory that does not come from operator new.
std::int64_t pages() {
  std::int64_t count = 0;
  std::ifstream("/proc/self/statm") >> count;
  return count;
}

/// Runs `updates` updates, and returns what `measure` gives before and after them while all processes stand still.
template <class Measure>
auto around_updates(const Job& job, Delivery delivery, int updates, Measure measure) {
  const std::string config = config_of("mixtral");
  const Side trainer(layout_of("fsdp2:shard=4", config, {.dtype = DType::f32}));
  const Side engine(layout_of(delivery == Delivery::shards ? "vllm:tp=2" : "hf", config, {.delivery = delivery}));
  Options options = job.options();
  options.bucket_bytes = options.group_bytes = 4096;
  options.threads = 2;

  std::pair<decltype(measure()), decltype(measure())> readings;
  std::barrier barrier(job.processes);
  CHECK(run(job, [&](const Process& process) {
          const auto read = [&](auto& reading) {
            barrier.arrive_and_wait();
            if (process.number == 0) reading = measure();
            barrier.arrive_and_wait();
          };
          Site site(trainer, engine, process.group);
          Connection connection = site.connect(options);
          site.train(updates);
          read(readings.first);
          for (Version version = 1; version <= updates; ++version) connection.update(version);
          read(readings.second);
          return site.verdict(updates);
        }) == "right");
  return readings;
}

TEST_CASE("an update allocates nothing once connected, not even the first") {
  FOR_EACH_JOB(job);
  const auto counts = around_updates(job, GENERATE(Delivery::shards, Delivery::tensors), 100, allocations);
  CHECK(counts.first > 0);
  CHECK(counts.second == counts.first);
}

TEST_CASE("leaked IPC handles: they stay level over 100 updates, and go with the connection") {
  FOR_EACH_JOB(job);
  const std::string idle = handles();
  const auto connected = around_updates(job, Delivery::shards, 100, handles);
  CHECK(connected.second == connected.first);
  CHECK((connected.first == idle) == (job.transport == TransportChoice::network));
  CHECK(handles() == idle);
}

TEST_CASE("memory stays level over 100 updates") {
  FOR_EACH_JOB(job);
  const auto mapped = around_updates(job, Delivery::tensors, 100, pages);
  CHECK(mapped.first > 0);
  CHECK(mapped.second == mapped.first);
}

}  // namespace
}  // namespace reshard::test
