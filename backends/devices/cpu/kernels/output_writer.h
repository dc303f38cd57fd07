#pragma once

#include "backends/devices/cpu/copy_digester.h"
#include "backends/devices/cpu/kernels/copy.h"

namespace reshard::transforms {

/// How a result that is being made is written and digested.
struct OutputWriter {
  Stores stores;
  CopyDigester digester;  ///< It is shown all of the result, in order, while that is in the cache.
};

}  // namespace reshard::transforms
