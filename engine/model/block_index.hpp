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
