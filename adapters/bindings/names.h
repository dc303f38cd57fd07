#pragma once

#include <nanobind/nanobind.h>

namespace reshard::python {

/// Binds what gives a trainer's tensors their names, as it does those of a checkpoint.
void bind_names(nanobind::module_& module);

}  // namespace reshard::python
