#pragma once

#include <nanobind/nanobind.h>

namespace reshard::python {

void bind_megatron(nanobind::module_& module);

}  // namespace reshard::python
