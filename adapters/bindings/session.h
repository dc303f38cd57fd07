#pragma once

#include <nanobind/nanobind.h>

namespace reshard::python {

/// Binds Session: one process's part in joining a trainer to an engine replica. reshard._transfer.link drives it.
void bind_session(nanobind::module_& module);

}  // namespace reshard::python
