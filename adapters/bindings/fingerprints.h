#pragma once

#include <cstdint>
#include <span>

#include <nanobind/nanobind.h>

namespace reshard::python {

/// One number for each of many tensors, in the form that Python compares fastest.
[[nodiscard]] inline nanobind::bytes packed(std::span<const std::uint64_t> numbers) {
  return nanobind::bytes(numbers.data(), numbers.size_bytes());
}

/// Binds the checks that an update makes for each tensor and module. None lets go of the GIL for each tensor, since
/// a busy trainer would take milliseconds to give it back.
void bind_fingerprints(nanobind::module_& module);

}  // namespace reshard::python
