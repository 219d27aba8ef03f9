#pragma once

#include <span>

#include <towline/engine/vae/plan.hpp>
#include <towline/transport/group.hpp>

// These collectives exchange rows between ranks that each hold a band. `Band` calls them on the
// thread that runs the decoder. Each TensorSet is one tensor, whose rows are its second-last
// dimension. `bands` has every rank's rows, in order.

namespace towline::vae {

struct HaloRows {
  TensorSet top;
  TensorSet bottom;
};

/// Fills `beyond` with the rows above and below this rank's band, from however many ranks hold
/// them. Rows outside the image are left alone. `beyond` has the same depth on every rank. `own`
/// holds that many of the band's first and last rows, or all of a thinner band. `meanwhile` runs
/// while the rows travel.
void swap_borders(const Group& group, std::span<const Range> bands, const HaloRows& own,
                  const HaloRows& beyond, const std::function<void()>& meanwhile);

/// Fills every rank's `whole` from the bands.
void gather_bands(const Group& group, std::span<const Range> bands, const TensorSet& mine,
                  const TensorSet& whole);

}  // namespace towline::vae
