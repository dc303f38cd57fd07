#pragma once

#include "resharder/cpu/kernels.h"
#include "resharder/cpu/meter.h"

namespace reshard::transforms {

/// How a result that is being made is written and tallied.
struct Outlet {
  Stores stores;
  Meter meter;  ///< It is shown all of the result, in order, while that is in the cache.
};

}  // namespace reshard::transforms
