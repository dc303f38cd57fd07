#pragma once

#include <dlfcn.h>

#include "interface/support/fail.h"

namespace reshard::cuda {

/// A shared library, loaded for good. A copy that the process has loaded already, as PyTorch does, comes first.
class Library {
 public:
  explicit Library(const char* name) : name_(name), handle_(::dlopen(name, RTLD_NOW | RTLD_LOCAL)) {
    if (handle_ == nullptr) fail<SystemError>("cannot load {}", ::dlerror());
  }

  /// Looks in this library alone, and so passes by whatever was preloaded under the same name.
  template <class Function>
  [[nodiscard]] Function* find(const char* symbol) const {
    void* found = ::dlsym(handle_, symbol);
    if (found == nullptr) fail<SystemError>("{} is too old: it has no {}", name_, symbol);
    return reinterpret_cast<Function*>(found);
  }

 private:
  const char* name_;
  void* handle_;
};

}  // namespace reshard::cuda
