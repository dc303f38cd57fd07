#pragma once

#include <cstdint>
#include <string>

#include <reshard/box.h>
#include <reshard/sink.h>

#include "interface/device.h"
#include "interface/formula.h"

namespace reshard {

/// What transforming weights asks of the GPU that they are on, before an update streams. Each call's work is over when
/// it returns, and only open() allocates or may wait for the whole GPU.
class TransformDevice {
 public:
  virtual ~TransformDevice() = default;

  /// Makes the workspace, once. It is in host memory, which the GPU can write.
  [[nodiscard]] virtual Memory open(std::int64_t bytes) = 0;
  /// Where the GPU reads the workspace.
  [[nodiscard]] virtual const std::byte* device_copy() const = 0;
  /// Brings some bytes of the device copy up to date.
  virtual void publish(Interval bytes) = 0;

  /// Whether `memory` is the GPU's, and not the host's. Throws InputError, with `name`, if it is neither.
  [[nodiscard]] virtual bool holds(ConstMemory memory, const std::string& name) const = 0;
  /// Finds the maxima of a list of formulas in the device copy, which have `blocks` blocks in all.
  virtual void find_maxima(const PlacedFormula* formulas, std::int64_t blocks) = 0;

  [[nodiscard]] virtual Footprint footprint() const = 0;
};

}  // namespace reshard
