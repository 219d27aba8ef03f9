#include <map>
#include <set>

#include <towline/common/error.hpp>
#include <towline/engine/offload/block_index.hpp>
#include <towline/engine/offload/blocks.hpp>

namespace towline {
namespace {

/// Looks up each module that `name` lies in, outermost first.
template <class Paths>
auto find_ancestor(const Paths& paths, std::string_view name) {
  for (size_t dot = name.find('.'); dot != std::string_view::npos; dot = name.find('.', dot + 1)) {
    if (const auto found = paths.find(name.substr(0, dot)); found != paths.end()) return found;
  }
  return paths.end();
}

}  // namespace

std::vector<std::string> find_blocks(std::span<const ModuleInfo> modules) {
  // Siblings differ only in a final number, as "h.3" and "h.4" do.
  const auto family = [](const ModuleInfo& module) {
    return std::pair(module.path.substr(0, module.path.find_last_not_of("0123456789") + 1),
                     module.type);
  };
  std::map<std::pair<std::string, std::string>, size_t> sizes;
  for (const ModuleInfo& module : modules) ++sizes[family(module)];

  std::set<std::string, std::less<>> repeated;
  for (const ModuleInfo& module : modules) {
    const auto kind = family(module);
    const bool numbered = kind.first.empty() || kind.first.ends_with('.');
    if (numbered && sizes[kind] > 1) repeated.insert(module.path);
  }
  std::vector<std::string> blocks;
  for (const ModuleInfo& module : modules) {
    if (repeated.contains(module.path) && find_ancestor(repeated, module.path) == repeated.end()) {
      blocks.push_back(module.path);
    }
  }
  return blocks;
}

std::vector<size_t> entries_named(const Layout& layout, const std::string& pattern) {
  const std::string components = '.' + pattern + '.';
  std::vector<size_t> found;
  for (size_t index = 0; index < layout.entries().size(); ++index) {
    if (('.' + layout.entries()[index].name + '.').find(components) != std::string::npos)
      found.push_back(index);
  }
  if (found.empty()) throw NotFoundError("no tensor's name has ", quote(pattern), " in it");
  return found;
}

BlockIndex::BlockIndex(const std::vector<std::string>& blocks) {
  for (const std::string& block : blocks) {
    if (!positions_.emplace(block, positions_.size()).second) {
      throw InvalidArgumentError("the block ", quote(block), " is listed twice");
    }
  }
  for (const std::string& block : blocks) {
    if (const auto outer = find_ancestor(positions_, block); outer != positions_.end()) {
      throw InvalidArgumentError("the block ", quote(block), " lies inside ", quote(outer->first));
    }
  }
}

std::optional<size_t> BlockIndex::block_of(std::string_view name) const {
  const auto found = find_ancestor(positions_, name);
  if (found == positions_.end()) return std::nullopt;
  return found->second;
}

}  // namespace towline
