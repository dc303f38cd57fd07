#pragma once

#include <atomic>
#include <utility>

#include <nanobind/nanobind.h>

#include <reshard/error.h>

namespace reshard::python {

namespace nb = nanobind;

/// Makes reshard's errors those of the same names in Python.
void translate_errors();

/// Carries control and exceptions across the border, for C++ that runs without the GIL and calls back into Python.
class Interpreter {
 public:
  /// Runs C++ without the GIL. If it fails because Python did, that exception becomes the cause of the new one,
  /// or is raised again as it is if it is the likes of KeyboardInterrupt.
  template <class Action>
  decltype(auto) without_gil(Action&& action) {
    cause_.reset();
    try {
      const nb::gil_scoped_release release;
      return std::forward<Action>(action)();
    } catch (const Error& error) {
      raise(error);
    }
  }

  /// Runs Python from within without_gil(). An exception becomes an Error, so that the other processes can be told.
  template <class Action>
  decltype(auto) with_gil(Action&& action) {
    const nb::gil_scoped_acquire acquire;
    try {
      return std::forward<Action>(action)();
    } catch (const nb::python_error& error) {
      fail_with(error);
    }
  }

  /// From any thread.
  void interrupt() { interrupted_ = true; }
  /// From within without_gil(). On the main thread, it first runs the handlers of pending signals.
  [[nodiscard]] bool interrupted();

 private:
  [[noreturn]] void raise(const Error& error);
  [[noreturn]] void fail_with(const nb::python_error& error);

  nb::object cause_;
  std::atomic<bool> interrupted_ = false;
  unsigned long main_thread_ =
      nb::cast<unsigned long>(nb::module_::import_("threading").attr("main_thread")().attr("ident"));
};

}  // namespace reshard::python
