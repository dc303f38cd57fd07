#pragma once

#include <nanobind/nanobind.h>

#include <reshard/layout.h>

// Between C++ and the dataclasses of reshard._layout. Reading throws InputError for a value of the wrong kind.

namespace reshard::python {

namespace nb = nanobind;

/// The layout of one rank with these buffers.
[[nodiscard]] Layout read_buffers(nb::handle buffers);

void bind_layouts(nb::module_& module);

}  // namespace reshard::python
