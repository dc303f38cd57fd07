// The libFuzzer program, which tools/fuzz runs. libFuzzer leaves the options that start with two dashes to us:
// --target=NAME chooses the target, and --write-seed=FILE saves its seed. With no target, it lists them.

#include <cstdlib>
#include <span>

#include <fmt/core.h>

#include "fuzz/targets.h"
#include "support/scratch.h"

namespace {

std::unique_ptr<reshard::test::FuzzTarget> subject;

std::string option(std::span<char*> arguments, std::string_view prefix) {
  for (const std::string_view argument : arguments) {
    if (argument.starts_with(prefix)) return std::string(argument.substr(prefix.size()));
  }
  return "";
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerInitialize(const int* argc, char*** argv) {
  const std::span<char*> arguments(*argv, *argc);
  const std::string target = option(arguments, "--target=");
  if (target.empty()) {
    for (const auto& known : reshard::test::fuzz_targets()) fmt::print("{}\n", known);
    std::exit(0);
  }
  subject = reshard::test::fuzz_target(target);
  if (const std::string path = option(arguments, "--write-seed="); !path.empty()) {
    reshard::test::write_bytes(path, subject->seed());
  }
  return 0;
}

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" std::size_t LLVMFuzzerMutate(char* data, std::size_t size, std::size_t max_size);

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" std::size_t LLVMFuzzerCustomMutator(char* data, std::size_t size, std::size_t max_size, unsigned seed) {
  if (seed % 2 == 0) return LLVMFuzzerMutate(data, size, max_size);
  return reshard::test::with_extreme_number({data, size}, seed).copy(data, max_size);
}

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  static_cast<void>(subject->accepts({data, size}));
  return 0;
}
