#pragma once

#include <deque>

#include <towline/transport/backends/verbs/backoff.hpp>
#include <towline/transport/backends/verbs/rail.hpp>

namespace towline::verbs {

/// What a link knows of one of its rails.
struct RailRecord {
  enum class RailPhase : uint8_t {
    kDown,
    kDialing,
    kUp,
    kFencing,  ///< The rail has failed, and its slices wait for the target to destroy its end.
  };

  bool is_up() const { return phase == RailPhase::kUp; }

  std::shared_ptr<Rail> rail;
  Backoff backoff;
  /// Until this time, transfers wait for the rail's first dial instead of taking a farther rail.
  Clock::time_point awaited_until;
  /// Until this time, the rail gets only the slices that no other can take.
  Clock::time_point slow_until = {};
  Clock::time_point redial_at = {};
  RailPhase phase = RailPhase::kDown;
  /// True if some memory has the rail among its best. Only such a rail is dialed.
  bool wanted = false;
  /// True once a dial has ended, either way.
  bool tried = false;
  std::string details = {};
  Status problem = {};
};

/// Decides which rails a link should have, and which of them serve each affinity. It does no I/O.
/// `RailLink` owns it, and uses it under its own lock.
///
/// Each working port that has a partner gets a standing rail. Memory that is near other pairs of
/// ports adds rails between those. While those are not up, its bytes take the best of the rails
/// that are.
class RailTable {
 public:
  /// Makes the data path of a new rail.
  using MakeRail = std::function<std::shared_ptr<Rail>(size_t index, PortPair)>;

  RailTable(const VerbsResources& resources, Backlog& backlog, MakeRail make_rail);

  /// Each rail's index is its slot at the target, and its number in the backlog.
  std::deque<RailRecord>& records() { return records_; }
  const std::deque<RailRecord>& records() const { return records_; }
  const PortTable& remote() const { return remote_; }
  const PortTable& local() const { return local_; }
  bool has_candidates() const { return !candidates_.empty(); }

  /// Reads the local ports again, and decides afresh which rails are wanted. A rail whose port has
  /// come up or has a new address is due to be dialed at once. Returns true if any port has
  /// changed.
  bool set_ports(PortTable remote);
  /// Returns the affinity for memory with these costs, and true if that is new.
  std::pair<Affinity, bool> affinity_of(const PortCosts& here, const PortCosts& there);
  /// Tells the backlog which rails now serve each affinity.
  void assign_all();

  /// Returns the local ports that are nearest to any of these zones, of those that have a rail up.
  std::vector<size_t> nearest_live_ports(std::span<const Zone> zones) const;
  /// Returns true if a port of the peer has no rail up, so that a change there could add one.
  bool has_unused_remote_port() const;
  /// Describes the local ports, first those that have a rail up, and then those that should.
  std::string describe() const;
  std::vector<RailStatus> statuses() const;

 private:
  struct RailPlacement {
    Affinity affinity;
    /// The rails that would be best, as indices into `records_`.
    std::vector<size_t> best = {};
  };
  using Placements = std::map<std::pair<PortCosts, PortCosts>, RailPlacement>;

  /// Marks these rails as wanted, adds those that are new, and returns their indices.
  std::vector<size_t> want(std::span<const PortPair> pairs);
  void want_standing_rails();
  void want_best(Placements::value_type& placement);
  void assign(const Placements::value_type& placement);
  /// Chooses among the rails that are up, and slow only if `slow_too`.
  Rails choose_live(const Placements::key_type& costs, bool slow_too) const;

  const VerbsResources& resources_;
  Backlog& backlog_;
  const MakeRail make_rail_;
  PortTable local_;
  PortTable remote_;
  std::vector<RailCandidate> candidates_;
  std::deque<RailRecord> records_;
  std::map<PortPair, size_t> indices_;
  Placements placements_;
};

}  // namespace towline::verbs
