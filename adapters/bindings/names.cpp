#include "names.h"

#include <map>

#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "backends/checkpoints/name_selection.h"

namespace reshard::python {
namespace {

using namespace nanobind::literals;

/// Returns the new name of each of `names` that is not excluded.
std::map<std::string, std::string> select_names(const std::vector<std::string>& names, std::vector<std::string> exclude,
                                                std::vector<std::pair<std::string, std::string>> rename) {
  checkpoints::NameSelection selection(std::move(exclude), std::move(rename));
  std::map<std::string, std::string> selected;
  for (const std::string& name : names) {
    if (!selection.excludes(name)) selected.emplace(name, selection.renamed(name));
  }
  selection.require_patterns_used();
  selection.require_prefixes_used();
  return selected;
}

}  // namespace

void bind_names(nanobind::module_& module) {
  module.def("select_names", &select_names, "names"_a, "exclude"_a, "rename"_a);
}

}  // namespace reshard::python
