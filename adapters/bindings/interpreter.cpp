#include "interpreter.h"

#include <memory>

#include <unistd.h>

#include "interface/support/fail.h"

namespace reshard::python {
namespace {

nb::object error_class(const char* name) { return nb::module_::import_("reshard._errors").attr(name); }

nb::object exception_for(const Error& error) {
  const char* name = "Error";
  if (dynamic_cast<const InputError*>(&error) != nullptr) name = "InputError";
  if (dynamic_cast<const SystemError*>(&error) != nullptr) name = "SystemError";
  if (dynamic_cast<const PeerError*>(&error) != nullptr) name = "PeerError";
  return error_class(name)(decoded(error.what()));
}

void set_error(nb::handle exception) { PyErr_SetObject(exception.type().ptr(), exception.ptr()); }

bool ends_the_program(nb::handle exception) { return !nb::isinstance(exception, nb::handle(PyExc_Exception)); }

/// Nothing unwinds `take` but the end of the thread. Inlined into a destructor, that would abort before `sleeper` ends.
template <class Take>
[[gnu::noinline]] void take_gil_or_sleep(Take take) {
  const auto sleep = [](const bool* has_gil) {
    while (!*has_gil) ::pause();
  };
  bool has_gil = false;
  const std::unique_ptr<const bool, decltype(sleep)> sleeper(&has_gil, sleep);
  take();
  has_gil = true;  // NOLINT(clang-analyzer-deadcode.DeadStores)
}

}  // namespace

nb::object decoded(std::string_view text) {
  return nb::bytes(text.data(), text.size()).attr("decode")("utf-8", "replace");
}

GilHeld::GilHeld() {
  take_gil_or_sleep([this] { state_ = PyGILState_Ensure(); });
}

GilHeld::~GilHeld() {
  // Python code lets go of the GIL now and then, so the thread may have been ended in there.
  while (PyGILState_Check() == 0) ::pause();
  PyGILState_Release(state_);
}

GilReleased::~GilReleased() {
  take_gil_or_sleep([this] { PyEval_RestoreThread(thread_); });
}

void translate_errors() {
  nb::register_exception_translator([](const std::exception_ptr& failure, void* /*payload*/) {
    try {
      std::rethrow_exception(failure);
    } catch (const Error& error) {
      set_error(exception_for(error));
    } catch (const std::bad_alloc& error) {
      set_error(exception_for(SystemError(explain(error))));
    } catch (const std::system_error& error) {
      set_error(exception_for(SystemError(explain(error))));
    }
  });
}

bool Interpreter::interrupted() {
  if (!interrupted_ && PyThread_get_thread_ident() == main_thread_) {
    const GilHeld held;
    if (PyErr_CheckSignals() != 0) {
      cause_ = nb::borrow(nb::python_error().value());
      interrupted_ = true;
    }
  }
  return interrupted_;
}

void Interpreter::raise(const Error& error) {
  const nb::object cause = std::move(cause_);
  const nb::object exception = cause && ends_the_program(cause) ? cause : exception_for(error);
  if (cause && !exception.is(cause)) exception.attr("__cause__") = cause;
  set_error(exception);
  throw nb::python_error();
}

void Interpreter::raise_pending() {
  if (!interrupted_ || !cause_) return;
  set_error(std::exchange(cause_, {}));
  throw nb::python_error();
}

bool Interpreter::keep_if_ending(const nb::python_error& error) {
  if (!ends_the_program(error.value())) return false;
  cause_ = nb::borrow(error.value());
  interrupted_ = true;
  return true;
}

void Interpreter::fail_with(const nb::python_error& error) {
  const nb::handle exception = error.value();
  if (!keep_if_ending(error) && !cause_) cause_ = nb::borrow(exception);
  const auto encoded = nb::bytes(nb::str(exception).attr("encode")("utf-8", "replace"));
  const std::string_view text(encoded.c_str(), encoded.size());
  if (error.matches(error_class("InputError"))) fail("{}", text);
  if (error.matches(error_class("Error"))) fail<SystemError>("{}", text);
  fail<SystemError>("{}: {}", nb::str(exception.type().attr("__name__")).c_str(), text);
}

}  // namespace reshard::python
