#pragma once

#include <towline/common/codec.hpp>
#include <towline/transport/backend/backend.hpp>

// End-to-end checksums. Once a batch has landed, the initiator sums its side part by part, and asks
// the owner whether the same bytes of the grant have the same sum. A request is the grant's id, the
// sum, and the Regions of the grant in the order summed.

namespace towline {

/// Sums the next part of a batch, and returns the request for it.
std::string next_audit(SegmentCursor& walker, const Batch& batch);

/// At the owner, with the grant's id already read. Throws ChecksumError when the sums differ.
void check_audit(Decoder request, const TargetLease& loan);

}  // namespace towline
