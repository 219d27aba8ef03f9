#pragma once

#include <span>
#include <string>
#include <vector>

namespace towline {

/// A submodule that has parameters and is called as a whole.
struct ModuleInfo {
  /// Its dotted path, as "transformer.h.3".
  std::string path;
  /// Anything that is equal for modules of one class.
  std::string type;
};

/// A model's repeated blocks, in the order given: the outermost numbered submodules that have a
/// numbered sibling of the same type.
std::vector<std::string> find_blocks(std::span<const ModuleInfo> modules);

}  // namespace towline
