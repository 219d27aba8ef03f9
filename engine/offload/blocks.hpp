#pragma once

#include <span>
#include <string>
#include <vector>

namespace towline {

/// A submodule that has parameters and is called as a whole.
struct ModuleInfo {
  /// The module's dotted path, such as "transformer.h.3".
  std::string path;
  /// Any string that is equal for modules of one class.
  std::string type;
};

/// Returns the paths of a model's blocks, in the order given. The blocks are the outermost numbered
/// submodules that have a numbered sibling of the same type, or that are members of a list such as
/// a ModuleList. A member with no repeats beside it is skipped if it holds repeated blocks itself.
/// In a model with no repeats at all, every outermost numbered submodule is a block.
std::vector<std::string> find_blocks(std::span<const ModuleInfo> modules);

}  // namespace towline
