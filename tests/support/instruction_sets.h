#pragma once

#include <cstdint>

#include <hwy/targets.h>

#include "support/catch.h"

namespace reshard::test {

/// Calls `action` once for each that this CPU has, and makes the kernels use it.
template <class Action>
void with_each_instruction_set(Action action) {
  for (std::int64_t left = hwy::SupportedTargets(); left != 0; left &= left - 1) {
    INFO(hwy::TargetName(left & -left));
    hwy::SetSupportedTargetsForTest(left & -left);
    action();
    hwy::SetSupportedTargetsForTest(0);
  }
}

}  // namespace reshard::test
