#pragma once

#include <stdexcept>

namespace reshard {

/// Error is the base of every error that reshard throws. The subclass says whose fault it was.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A layout, file or argument is wrong, or ranks disagree about one. Trying again will not help.
class InputError : public Error {
 public:
  using Error::Error;
};

/// The operating system, a library, a source or a sink failed.
class SystemError : public Error {
 public:
  using Error::Error;
};

/// Another process missed a deadline or broke the protocol. Its process group cannot be used again.
class PeerError : public Error {
 public:
  using Error::Error;
};

}  // namespace reshard
