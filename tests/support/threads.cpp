// Jobs whose processes are threads.

#include <atomic>
#include <barrier>
#include <thread>

#include "support/fake_network.h"
#include "support/job.h"

namespace reshard::test {

std::vector<Job> jobs() {
  using enum TransportChoice;
  return {{2, shared_memory}, {3, shared_memory}, {2, network}, {3, network}, {5, automatic, {0, 0, 1, 1, 2}}};
}

std::vector<std::string> run_each(const Job& job, const Body& body) {
  const std::vector<ProcessGroup> groups = fake_groups(job.processes, job.hosts);
  std::vector<std::string> outcomes(job.processes);
  std::atomic<int> running = job.processes;
  const auto freeze = [&] {
    while (running > 1) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  };
  std::barrier barrier(job.processes);
  const auto wait_for_all = [&] { barrier.arrive_and_wait(); };
  std::vector<std::thread> threads(job.processes);
  for (int number = 0; number < job.processes; ++number) {
    threads[number] = std::thread([&, number] {
      outcomes[number] = outcome_of([&] { return body({groups[number], number, freeze, wait_for_all}); });
      --running;
    });
  }
  for (std::thread& thread : threads) thread.join();
  return outcomes;
}

}  // namespace reshard::test
