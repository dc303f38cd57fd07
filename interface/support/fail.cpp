#include "interface/support/fail.h"

#include <new>

#include <sys/resource.h>

namespace reshard {
namespace {

std::string remedy_for_memory() {
  rlimit limit{};
  if (::getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY) {
    return fmt::format("this process may have only {} MiB, so raise `ulimit -v`", limit.rlim_cur >> 20);
  }
  return "free some memory, or spread the ranks over more hosts";
}

}  // namespace

bool is_exhaustion(std::error_code cause) {
  return cause == std::errc::not_enough_memory || cause == std::errc::too_many_files_open ||
         cause == std::errc::too_many_files_open_in_system;
}

std::string explain(std::error_code cause) {
  if (cause == std::errc::not_enough_memory) return "out of memory; " + remedy_for_memory();
  if (cause == std::errc::too_many_files_open) return cause.message() + "; raise the limit with `ulimit -n`";
  if (cause == std::errc::too_many_files_open_in_system) return cause.message() + "; raise the sysctl fs.file-max";
  return cause.message();
}

std::string explain(const std::exception& error) {
  if (dynamic_cast<const std::bad_alloc*>(&error) != nullptr) {
    return explain(std::make_error_code(std::errc::not_enough_memory));
  }
  const auto* system = dynamic_cast<const std::system_error*>(&error);
  if (system == nullptr) return error.what();
  // This is how std::thread fails.
  if (system->code() == std::errc::resource_unavailable_try_again) {
    return "cannot start a thread: out of memory or of processes; ask for fewer threads, or raise `ulimit -v` or "
           "`ulimit -u`";
  }
  return is_exhaustion(system->code()) ? explain(system->code()) : error.what();
}

void rethrow_explained() {
  try {
    throw;
  } catch (const std::bad_alloc& error) {
    throw SystemError(explain(error));
  } catch (const std::system_error& error) {
    throw SystemError(explain(error));
  }
}

}  // namespace reshard
