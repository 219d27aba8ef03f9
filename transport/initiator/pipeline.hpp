#pragma once

#include <deque>
#include <set>

#include <towline/transport/backend/job.hpp>
#include <towline/transport/io/device_loop.hpp>

namespace towline {

class Connection;

/// One run of a batch that has a DevicePath. It is cut into legs, which take their steps
/// independently, so that the steps overlap:
///
///     gather into the source's ring  ->  the link  ->  scatter from the destination's ring
///
/// A side that the link can reach has no ring and no such step. It belongs to the runtime's device
/// loop, but for `start`, `stop` and `post`.
class Pipeline : public std::enable_shared_from_this<Pipeline> {
 public:
  /// As `Job::moved`.
  using OnMoved = std::function<void(const Status&)>;

  /// If it throws, `on_moved` is never called.
  static std::shared_ptr<Pipeline> start(std::shared_ptr<Connection> connection,
                                         std::shared_ptr<const Batch> batch,
                                         std::shared_ptr<const Lease> lease, bool urgent,
                                         OnMoved on_moved);
  Pipeline(std::shared_ptr<Connection> connection, std::shared_ptr<const Batch> batch,
           std::shared_ptr<const Lease> lease, bool urgent, OnMoved on_moved);

  /// Starts no more steps, and ends with `why` once none touches local memory.
  void stop(const Status& why);
  bool post(Task task) { return loop_.post(std::move(task)); }

  // For Staging.
  bool is_urgent() const { return urgent_; }
  GrantId grant() const { return grant_; }
  bool needs_ring_there() const { return passage_.staged_there; }
  /// The size of its next leg, or 0 if there will be none.
  uint64_t wanted_slot() const;
  void fill(Region slot);
  /// With `for_want_of_nic`, it starts again through the rings once every leg is back.
  void fail(const Status& why, bool for_want_of_nic = false);

 private:
  enum class Step : uint8_t { kGather, kLink, kScatter, kCopyMapped, kVouch };
  class Leg;
  using LegPtr = std::shared_ptr<Leg>;

  void begin();
  void advance(const LegPtr& leg, const Status& last_step);
  void take(const LegPtr& leg, Step step);
  void copy_here(const LegPtr& leg, const Plan& plan, const Memory& source,
                 const Memory& destination);
  void copy_there(const LegPtr& leg, Plan plan);
  void cross_link(const LegPtr& leg);
  void hold_back_later_writes();
  void settle();
  void retry_without_nic();
  /// Every byte has landed.
  void conclude() const;

  const std::shared_ptr<Connection> connection_;
  DeviceLoop& loop_;
  const bool urgent_;
  const bool reads_;
  const GrantId grant_;

  /// Both null once it has ended.
  std::shared_ptr<const Batch> batch_;
  OnMoved on_moved_;
  /// Held until the last leg is back, which after a failure may be later.
  std::shared_ptr<const Lease> lease_;
  std::shared_ptr<const Batch> ring_;
  std::shared_ptr<void> loop_running_;
  /// Holds back later writes to the grant while a failed write has legs on the link.
  std::shared_ptr<const void> stray_;

  DevicePath passage_;
  Plan::Cursor cursor_;
  uint64_t uncut_ = 0;
  std::set<LegPtr> legs_;
  Status failure_;
  /// Whether the only failure so far is that the link has no NIC left.
  bool wants_nic_ = false;
};

}  // namespace towline
