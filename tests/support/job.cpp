#include "support/job.h"

#include <array>

#include <fmt/core.h>

#include "support/catch.h"

namespace reshard::test {

std::string run(const Job& job, const Body& body) {
  const std::vector<std::string> outcomes = run_each(job, body);
  REQUIRE(outcomes == std::vector(job.processes, outcomes.front()));
  return outcomes.front();
}

std::string outcome_of(const std::function<std::string()>& action) {
  try {
    return action();
  } catch (const InputError& error) {
    return fmt::format("InputError: {}", error.what());
  } catch (const SystemError& error) {
    return fmt::format("SystemError: {}", error.what());
  } catch (const PeerError& error) {
    return fmt::format("PeerError: {}", error.what());
  } catch (const std::exception& error) {
    return fmt::format("another exception: {}", error.what());
  }
}

std::string to_string(const Job& job) {
  constexpr std::array kTransports{"either transport", "shared memory", "the network", "NCCL"};
  return fmt::format("{} processes on {} hosts, over {}", job.processes, job.hosts.empty() ? 1 : job.hosts.back() + 1,
                     kTransports.at(static_cast<std::size_t>(job.transport)));
}

}  // namespace reshard::test
