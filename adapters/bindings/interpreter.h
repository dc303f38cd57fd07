#pragma once

#include <atomic>
#include <string_view>
#include <utility>

#include <nanobind/nanobind.h>

#include <reshard/error.h>

namespace reshard::python {

namespace nb = nanobind;

/// Makes reshard's errors those of the same names in Python.
void translate_errors();

/// A str for a text that may quote a file or a peer, and so need not be UTF-8.
[[nodiscard]] nb::object decoded(std::string_view text);

/// Holds the GIL, and the opposite. Python ends a daemon thread that asks for the GIL during shutdown, by unwinding its
/// stack, which C++ answers with an abort. These put such a thread to sleep instead.
class GilHeld {
 public:
  GilHeld();
  GilHeld(const GilHeld&) = delete;
  GilHeld& operator=(const GilHeld&) = delete;
  ~GilHeld();

 private:
  PyGILState_STATE state_ = PyGILState_UNLOCKED;
};

class GilReleased {
 public:
  GilReleased() = default;
  GilReleased(const GilReleased&) = delete;
  GilReleased& operator=(const GilReleased&) = delete;
  ~GilReleased();

 private:
  PyThreadState* thread_ = PyEval_SaveThread();
};

/// Carries control and exceptions between Python and C++, for C++ that runs without the GIL and calls back into Python.
class Interpreter {
 public:
  /// Runs C++ without the GIL. If it fails because Python did, that exception becomes the cause of the new one,
  /// or is raised again as it is if it is the likes of KeyboardInterrupt.
  template <class Action>
  decltype(auto) without_gil(Action&& action) {
    cause_.reset();
    try {
      const GilReleased released;
      return std::forward<Action>(action)();
    } catch (const Error& error) {
      raise(error);
    }
  }

  /// Runs Python from within without_gil(). An exception becomes an Error, so that the other processes can be told.
  template <class Action>
  decltype(auto) with_gil(Action&& action) {
    const GilHeld held;
    try {
      return std::forward<Action>(action)();
    } catch (const nb::python_error& error) {
      fail_with(error);
    }
  }

  /// The same, where a failure has nowhere to go. The likes of KeyboardInterrupt are kept for raise_pending().
  template <class Action>
  void notify(nb::handle whom, Action&& action) noexcept {
    // Otherwise the handler of a signal that is pending would run within the action, and cut it short.
    static_cast<void>(interrupted());
    const GilHeld held;
    try {
      std::forward<Action>(action)();
    } catch (nb::python_error& error) {
      if (!keep_if_ending(error)) error.discard_as_unraisable(whom);
    }
  }

  /// After a without_gil() that returned: raises an interruption that came too late to fail it.
  void raise_pending();

  /// From any thread.
  void interrupt() { interrupted_ = true; }
  /// From within without_gil(). On the main thread, it first runs the handlers of pending signals.
  [[nodiscard]] bool interrupted();

 private:
  [[noreturn]] void raise(const Error& error);
  [[noreturn]] void fail_with(const nb::python_error& error);
  bool keep_if_ending(const nb::python_error& error);

  nb::object cause_;
  std::atomic<bool> interrupted_ = false;
  unsigned long main_thread_ =
      nb::cast<unsigned long>(nb::module_::import_("threading").attr("main_thread")().attr("ident"));
};

}  // namespace reshard::python
