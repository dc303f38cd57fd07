// On a real GPU, this leaves out the tests that need the simulator's controls. With neither, it reports a skip.

#include <vector>

#include <fmt/core.h>

#include "backends/transports/nccl/communicator.h"
#include "support/runner.h"
#include "tests/backends/devices/cuda/cluster.h"

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  using namespace reshard::test;
  constexpr int kSkipped = 77;
  const std::string found = run_on({{}}, [](const Node&) { return "on " + reshard::cuda::list_gpus().at(0).name; });
  if (!found.starts_with("on ")) {
    fmt::print("{}: there is no GPU: {}\n", is_simulated() ? "FAILED" : "SKIPPED", found);
    return is_simulated() ? 1 : kSkipped;
  }
  fmt::print("Running {}\n", found);
  std::string filter = "~[simulated]";
  const std::string nccl = run_on({{}}, [](const Node&) { return "with " + reshard::cuda::nccl_version(); });
  if (!is_simulated() && !nccl.starts_with("with ")) {
    fmt::print("SKIPPED: the tests that need NCCL: {}\n", nccl);
    filter += "~[nccl]";
  }
  std::fflush(stdout);
  std::vector<char*> arguments(argv, argv + argc);
  if (!is_simulated()) arguments.push_back(filter.data());
  return run_catch(static_cast<int>(arguments.size()), arguments.data());
}
