#pragma once

#include <towline/storage/layout/adjacent.hpp>

namespace towline {

/// The same tensors, laid out for one allocation: a section for each dtype, with the sections and
/// the tensors in each in their given order.
///
/// Dense tensors keep their strides, and gapped ones are compacted. Tensors that share bytes go on
/// sharing them, in the section of the first; views that only interleave are stored apart.
///
/// Each `adjacent` list goes where the earliest of its tensors would have, with no padding inside.
/// Throws InvalidArgumentError unless they have one dtype, and overlap no other tensor in part.
Layout pack_layout(const Layout& layout, const Adjacent& adjacent = {});

/// Lays out tensors that share nothing, whatever offsets their views state.
Layout pack_separately(std::vector<Layout::Entry> entries, const Adjacent& adjacent = {});

}  // namespace towline
