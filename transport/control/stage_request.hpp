#pragma once

#include <towline/transport/backend/backend.hpp>

namespace towline {

/// Asks the owner to copy between a grant and the pinned ring that it has lent this session: out of
/// the grant for a read, and into it for a write. With no runs, it asks only whether the grant is
/// still lent.
struct StageRequest {
  GrantId grant;
  Direction direction;
  Plan plan;

  std::string serialize() const;
  /// Throws FormatError for more than a chunk.
  static StageRequest parse(std::string_view bytes);

  /// Throws AccessError unless the two loans allow the copy.
  void check(const TargetLease& lent, const TargetLease* ring) const;
};

}  // namespace towline
