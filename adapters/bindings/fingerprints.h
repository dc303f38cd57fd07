#pragma once

#include <nanobind/nanobind.h>

namespace reshard::python {

/// Binds fingerprints(): for each tensor, a digest of its address, device, type, shape and strides, or None if that
/// cannot be had quickly. This is all that an update does for each tensor.
void bind_fingerprints(nanobind::module_& module);

}  // namespace reshard::python
