#include "interpreter.h"

#include <cstring>
#include <string>

#include "interface/fail.h"

namespace reshard::python {
namespace {

nb::object error_class(const char* name) { return nb::module_::import_("reshard._errors").attr(name); }

nb::object exception_for(const Error& error) {
  const char* name = "Error";
  if (dynamic_cast<const InputError*>(&error) != nullptr) name = "InputError";
  if (dynamic_cast<const SystemError*>(&error) != nullptr) name = "SystemError";
  if (dynamic_cast<const PeerError*>(&error) != nullptr) name = "PeerError";
  // The text may quote a file or a peer, and so need not be UTF-8.
  return error_class(name)(nb::bytes(error.what(), std::strlen(error.what())).attr("decode")("utf-8", "replace"));
}

void set_error(nb::handle exception) { PyErr_SetObject(exception.type().ptr(), exception.ptr()); }

bool ends_the_program(nb::handle exception) { return !nb::isinstance(exception, nb::handle(PyExc_Exception)); }

}  // namespace

void translate_errors() {
  nb::register_exception_translator([](const std::exception_ptr& failure, void* /*payload*/) {
    try {
      std::rethrow_exception(failure);
    } catch (const Error& error) {
      set_error(exception_for(error));
    }
  });
}

bool Interpreter::interrupted() {
  if (!interrupted_ && PyThread_get_thread_ident() == main_thread_) {
    const nb::gil_scoped_acquire acquire;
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

void Interpreter::fail_with(const nb::python_error& error) {
  const nb::handle exception = error.value();
  if (ends_the_program(exception)) interrupted_ = true;
  if (!cause_ || ends_the_program(exception)) cause_ = nb::borrow(exception);
  const auto encoded = nb::bytes(nb::str(exception).attr("encode")("utf-8", "replace"));
  const std::string_view text(encoded.c_str(), encoded.size());
  if (error.matches(error_class("InputError"))) fail("{}", text);
  if (error.matches(error_class("Error"))) fail<SystemError>("{}", text);
  fail<SystemError>("{}: {}", nb::str(exception.type().attr("__name__")).c_str(), text);
}

}  // namespace reshard::python
