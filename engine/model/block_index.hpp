#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include <towline/storage/layout/layout.hpp>

namespace towline {

/// Returns the indices of the entries whose names contain `pattern` as whole path components.
/// Throws NotFoundError if there is none.
std::vector<size_t> entries_named(const Layout& layout, const std::string& pattern);

/// Finds the outermost module in `paths` that contains `name`. Returns `paths.end()` if none does.
template <class Paths>
auto find_ancestor(const Paths& paths, std::string_view name) {
  for (size_t dot = name.find('.'); dot != std::string_view::npos; dot = name.find('.', dot + 1)) {
    if (const auto found = paths.find(name.substr(0, dot)); found != paths.end()) return found;
  }
  return paths.end();
}

/// Maps a tensor's name to the block that contains the tensor.
///
/// `Partition` and `find_layers` each build one, on the thread that makes a streamer or starts a
/// load. It never changes afterwards, so any thread may read it.
class BlockIndex {
 public:
  /// Throws InvalidArgumentError when a block is listed twice, or lies inside another.
  explicit BlockIndex(const std::vector<std::string>& blocks);

  /// Returns the list position of the block that contains `name`, if any block does.
  std::optional<size_t> block_of(std::string_view name) const;

 private:
  std::map<std::string, size_t, std::less<>> positions_;
};

}  // namespace towline
