#pragma once

#include <nanobind/nanobind.h>

namespace reshard::python {

/// Binds the checks that an update makes for each tensor and module.
/// fingerprints() gives a digest of each tensor's address, device, type, shape and strides, or None if that cannot be
/// had quickly. digest_of_values() tells which objects some dicts hold, without touching those objects as Python would.
/// count_values() counts them likewise, leaving out None.
void bind_fingerprints(nanobind::module_& module);

}  // namespace reshard::python
