#include <towline/common/error.hpp>
#include <towline/engine/model/block_index.hpp>

namespace towline {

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
