#pragma once

#include <dlfcn.h>

#include <towline/common/error.hpp>

namespace towline {

/// A library that is loaded at run time. It is never unloaded, since what it made can outlive every
/// agent.
class SharedLibrary {
 public:
  /// Throws NotFoundError when it is not installed. `oldest` is a release that has all we need.
  SharedLibrary(const char* file, const char* oldest)
      : module_(::dlopen(file, RTLD_NOW | RTLD_LOCAL)), file_(file), oldest_(oldest) {
    if (module_ == nullptr) throw NotFoundError(file, " is not installed");
  }

  /// Leaves `slot` null when there is no such function.
  template <class Function>
  void bind_if_present(Function*& slot, const char* name) const {
    slot = reinterpret_cast<Function*>(::dlsym(module_, name));
  }

  template <class Function>
  void bind(Function*& slot, const char* name) const {
    bind_if_present(slot, name);
    if (slot == nullptr) throw ResourceError(file_, " lacks ", name, " (", oldest_, " has it)");
  }

  template <class Function>
  Function* require(const char* name) const {
    Function* function = nullptr;
    bind(function, name);
    return function;
  }

 private:
  void* module_;
  const char* file_;
  const char* oldest_;
};

}  // namespace towline
