#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include <towline/storage/layout/layout.hpp>

namespace towline {

/// The entries in whose name `pattern` is found, as whole components. Throws NotFoundError for
/// none.
std::vector<size_t> entries_named(const Layout& layout, const std::string& pattern);

/// Looks up each module that `name` lies in, outermost first.
template <class Paths>
auto find_ancestor(const Paths& paths, std::string_view name) {
  for (size_t dot = name.find('.'); dot != std::string_view::npos; dot = name.find('.', dot + 1)) {
    if (const auto found = paths.find(name.substr(0, dot)); found != paths.end()) return found;
  }
  return paths.end();
}

/// Tells which block a tensor is in, by its name.
class BlockIndex {
 public:
  /// Throws InvalidArgumentError when a block is listed twice, or lies inside another.
  explicit BlockIndex(const std::vector<std::string>& blocks);

  /// The block's position in the list, if a block holds `name`.
  std::optional<size_t> block_of(std::string_view name) const;

 private:
  std::map<std::string, size_t, std::less<>> positions_;
};

}  // namespace towline
