#pragma once

#include <span>

#include <towline/engine/pool/protocol/record.hpp>
#include <towline/storage/layout/plan.hpp>

namespace towline::pooling {

/// A node that could hold extents.
struct Vacancy {
  NodeRecord node;
  uint64_t capacity = 0;
  uint64_t free = 0;
};

/// Gives `record` holders, with extents in proportion to their capacity as far as they have room.
/// Throws ResourceError.
void apportion(Record& record, std::span<const Vacancy> vacancies);

/// Where each extent of a version lies, which follows from its record alone. A holder's extents are
/// its share: one allocation, in the version's order. Any range of extents is spread over the
/// holders as evenly as the whole is.
class Spread {
 public:
  struct Replica {
    /// An index into the record's holders.
    uint32_t holder;
    /// The extent's place in the share.
    uint32_t slot;
  };

  explicit Spread(Record record);

  const Record& record() const { return record_; }
  /// On different holders.
  std::span<const Replica> replicas_of(uint64_t extent) const;
  uint64_t share_size(size_t holder) const;
  /// The fewest replicas that any extent has on the holders that are `alive`.
  uint64_t fewest_replicas(const std::vector<bool>& alive) const;

  /// Adds to `plan` a part whose `side` lies in `extent`, with that side moved to a share's
  /// offsets.
  void add_in_share(Plan& plan, const Plan& part, Plan::Side side, uint64_t extent,
                    Replica replica) const;

 private:
  Record record_;
  std::vector<Replica> replicas_;
};

}  // namespace towline::pooling
