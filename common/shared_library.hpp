#pragma once

#include <dlfcn.h>

#include <towline/common/error.hpp>

namespace towline {

/// Loads a library at run time, so that one build also starts where the library is missing. The
/// bindings of CUDA, verbs, UCX and NCCL each make one, on the first thread that needs them. The
/// library is never unloaded, since objects that it made can outlive every agent.
class SharedLibrary {
 public:
  /// Throws NotFoundError if `file` is not installed. `oldest` names the oldest release that has
  /// every required function, for the error about a missing one.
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
