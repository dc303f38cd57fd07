#pragma once

#include <functional>
#include <string>
#include <vector>

#include <reshard/connection.h>

// Runs a test on several processes. A program links in either threads.cpp, where they are threads, or the
// one that starts under mpirun. Catch2 is for one thread, so each process returns what it saw, as text.

namespace reshard::test {

struct Job {
  int processes = 1;
  TransportChoice transport = TransportChoice::automatic;
  std::vector<int> hosts = {};  ///< Of each process, if they are not all on one. Under MPI only the last can be apart.

  /// With buckets that a small model fills many of, and a deadline that a hang does not take long to reach.
  [[nodiscard]] Options options() const {
    return {.bucket_bytes = 512, .transport = transport, .threads = 1, .timeout = std::chrono::seconds(20)};
  }
};

struct Process {
  ProcessGroup group;
  int number = 0;
  /// Does not return until all other processes have ended. Only the first call waits.
  std::function<void()> freeze;
  /// Returns when all processes have called it.
  std::function<void()> barrier;
};

using Body = std::function<std::string(const Process&)>;

/// The jobs that this program can run.
[[nodiscard]] std::vector<Job> jobs();

/// What each process returned, or what it threw as outcome_of() puts it.
[[nodiscard]] std::vector<std::string> run_each(const Job& job, const Body& body);

/// The same, for an outcome that every process must have. Fails the test if they differ.
[[nodiscard]] std::string run(const Job& job, const Body& body);

/// What `action` returns, or such as "InputError: " and the message.
[[nodiscard]] std::string outcome_of(const std::function<std::string()>& action);

[[nodiscard]] std::string to_string(const Job& job);

}  // namespace reshard::test

/// Repeats the rest of the test for each job.
#define FOR_EACH_JOB(job)                       \
  const Job job = GENERATE(from_range(jobs())); \
  INFO(to_string(job))
