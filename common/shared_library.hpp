#pragma once

#include <dlfcn.h>

#include <towline/common/error.hpp>

// TOWLINE_FUNCTION declares a member that points to a function, in a struct whose first member is
// the SharedLibrary `library`. cuda.h turns a name such as cuMemAlloc into the name of the version
// that it declares, so the name is expanded before it is quoted.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define TOWLINE_QUOTE(symbol) #symbol
#define TOWLINE_FUNCTION(member, function) \
  decltype(&function) member = library.require<decltype(function)>(TOWLINE_QUOTE(function))
// NOLINTEND(bugprone-macro-parentheses)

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

  /// Returns null if the library has no such function.
  template <class Function>
  Function* find(const char* name) const {
    return reinterpret_cast<Function*>(::dlsym(module_, name));
  }

  template <class Function>
  Function* require(const char* name) const {
    if (Function* function = find<Function>(name)) return function;
    throw ResourceError(file_, " lacks ", name, " (", oldest_, " has it)");
  }

 private:
  void* module_;
  const char* file_;
  const char* oldest_;
};

}  // namespace towline
