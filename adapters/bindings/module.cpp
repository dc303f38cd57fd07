// The private module reshard._core. reshard/_core.pyi has its types.

#include "fingerprints.h"
#include "interpreter.h"
#include "layout.h"
#include "memory.h"
#include "names.h"
#include "session.h"

NB_MODULE(_core, module) {  // NOLINT(performance-unnecessary-value-param)
  using namespace reshard::python;
  // A thread that still waits for a lost peer may outlive the interpreter, and what it holds is no leak.
  nb::set_leak_warnings(false);
  module.attr("__version__") = RESHARD_VERSION;
  translate_errors();
  bind_layouts(module);
  bind_fingerprints(module);
  bind_names(module);
  bind_memory(module);
  bind_session(module);
}
