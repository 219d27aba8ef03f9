#pragma once

#include <towline/storage/layout/adjacent.hpp>

namespace towline {

/// Returns the same tensors, laid out for one allocation. Each dtype has a section. The sections,
/// and the tensors within each, keep their given order.
///
/// Dense tensors keep their strides, and gapped ones are compacted. Tensors that share bytes go on
/// sharing them, in the section of the first; views that only interleave are stored apart.
///
/// Each `adjacent` list goes where the earliest of its tensors would have gone, with no padding
/// inside. Throws InvalidArgumentError unless a list's tensors have one dtype, and partly overlap
/// no other tensor.
Layout pack_layout(const Layout& layout, const Adjacent& adjacent = {});

/// Lays out tensors that share nothing, whatever offsets their views state.
Layout pack_separately(std::vector<Layout::Entry> entries, const Adjacent& adjacent = {});

}  // namespace towline
