#pragma once

#include <towline/transport/peer.hpp>

// These functions weigh sending changes against sending whole tensors. Publishers, nodes and
// readers call them, on any thread. Rates are in bytes per second.

namespace towline::pooling {

/// Returns the rate to expect from a peer before anything has been timed.
uint64_t nominal_rate(const Peer& peer);

/// Returns the rate that a dense transfer achieved, or 0 if it was too short to tell.
uint64_t measured_rate(uint64_t bytes, Duration time);

/// Returns true if a path of this rate is slower than looking through the bytes for changes.
bool is_worth_comparing(uint64_t rate, bool on_device);

/// Returns how many changes, among `bytes` of elements of `width`, take as long to handle and send
/// as the bytes themselves do.
uint64_t most_changes(uint64_t bytes, uint8_t width, uint64_t rate);

}  // namespace towline::pooling
