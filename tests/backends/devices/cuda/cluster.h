#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include <reshard/connection.h>

#include "backends/devices/cuda/gpu.h"

// Runs a test on several real processes, as CUDA IPC needs. They are forked, so this one never starts CUDA itself.

namespace reshard::test {

/// Where a process runs.
struct NodeSpec {
  int host = 0;                ///< Process 0 is on host 0.
  std::optional<int> gpu = 0;  ///< From 0 to 2, across all hosts.
  std::string faults = {};     ///< For the simulator.
};

using NodeSpecs = std::vector<NodeSpec>;

struct Node {
  ProcessGroup group;
  int number = 0;
  Options options;  ///< With this process's device, and with buckets that a small model fills many of.
  /// Returns when all processes have called it, or have ended.
  std::function<void()> barrier;
  std::function<bool(int process)> has_ended;
};

/// What each process returned; what it threw, as outcome_of() puts it; or how it died.
/// A machine with one real GPU plays them all, each under another name.
[[nodiscard]] std::vector<std::string> run_each_on(const NodeSpecs& node_specs,
                                                   const std::function<std::string(const Node&)>& body, int seed = 1);
/// The one outcome of all processes, or else their different ones, joined by " | ".
[[nodiscard]] std::string run_on(const NodeSpecs& node_specs, const std::function<std::string(const Node&)>& body,
                                 int seed = 1);

[[nodiscard]] bool is_simulated();
/// From now on, this process calls `action` in each turn of an update's or a collective's wait.
void on_each_watch(std::function<void()> action);

// For a process of a simulated run; see simulator/controls.h.

[[nodiscard]] std::int64_t simulator_count(const char* what);
void simulator_collective(const cuda::Gpu& gpu, Stream stream);
void simulator_unmap(const void* address);
void simulator_lie(const std::string& wait);
/// How many times this process has called `new`, outside the simulator.
[[nodiscard]] std::int64_t own_allocations();

}  // namespace reshard::test
