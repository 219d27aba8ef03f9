#pragma once

#include <towline/storage/layout/layout.hpp>

namespace towline {

/// Lists of tensor names. The tensors of one list lie end to end in its order and share a storage,
/// so that `cat` of them is a view.
using Adjacent = std::vector<std::vector<std::string>>;

/// Expands patterns such as {"q.weight", "k.weight"} into one list for each module whose tensors'
/// names have those endings. Throws NotFoundError for a pattern that fits no module, or only part
/// of one.
Adjacent find_adjacent(const std::vector<Layout::Entry>& entries, const Adjacent& patterns);

}  // namespace towline
