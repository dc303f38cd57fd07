#pragma once

#include <memory>

#include "interface/transport.h"
#include "interpreter.h"

namespace reshard::python {

/// A transport whose buckets are carried by a Python object, as in reshard._gloo, which must outlive it.
/// It is called once for each bucket, with a ticket that it punches from any thread. Polling needs no GIL.
[[nodiscard]] std::unique_ptr<Transport> carried_by(nb::handle carrier, Interpreter& interpreter,
                                                    const ControlPlane& control, const NetworkNeeds& needs);

void bind_tickets(nb::module_& module);

}  // namespace reshard::python
