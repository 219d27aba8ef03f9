#pragma once

#include <span>

#include <towline/engine/vae/plan.hpp>
#include <towline/transport/group.hpp>

// What ranks that each hold a band of rows send each other. Each set is one tensor, whose rows are
// its last dimension but one. `bands` has every rank's rows, in order.

namespace towline::vae {

struct HaloRows {
  TensorSet top;
  TensorSet bottom;
};

/// Fills `beyond` with the rows above and below this rank's band, from however many ranks hold
/// them. Rows outside the image are left alone. All ranks' `beyond` are equally deep, and `own` has
/// as many of the band's first and last rows, or all if it is thinner. `meanwhile` is `exchange`'s.
void swap_borders(const Group& group, std::span<const Range> bands, const HaloRows& own,
                  const HaloRows& beyond, const std::function<void()>& meanwhile);

/// Fills every rank's `whole` from the bands.
void gather_bands(const Group& group, std::span<const Range> bands, const TensorSet& mine,
                  const TensorSet& whole);

}  // namespace towline::vae
