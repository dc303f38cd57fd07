#pragma once

namespace reshard::test {

/// Runs the tests that the command line selects. Returns 0 if all pass.
[[nodiscard]] int run_catch(int argc, char** argv);

}  // namespace reshard::test
