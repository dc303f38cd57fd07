#pragma once

#include <nanobind/nanobind.h>

#include <reshard/layout.h>

// Between C++ and the dataclasses of reshard._layout. Reading throws InputError for a value of the wrong kind.

namespace reshard::python {

namespace nb = nanobind;

[[nodiscard]] DType read_dtype(nb::handle torch_dtype);
[[nodiscard]] Box read_box(nb::handle ranges);
/// The layout of one rank with these buffers.
[[nodiscard]] Layout read_buffers(nb::handle buffers);

[[nodiscard]] nb::object to_python(DType dtype);
[[nodiscard]] nb::tuple to_python(const Shape& shape);
[[nodiscard]] nb::tuple to_python(const Box& box);
[[nodiscard]] nb::object to_python(const Piece& piece);
[[nodiscard]] nb::object to_python(const Buffer& buffer);

void bind_layouts(nb::module_& module);

}  // namespace reshard::python
