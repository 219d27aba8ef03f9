#pragma once

#include <functional>

#include <towline/transport/backend/job.hpp>

namespace towline {

class Connection;

/// The base of Pipeline and Reordering, which move a batch as several legs, each through a slot of
/// a bounce buffer. An Operation creates one, and calls `start` on the thread that planned the
/// batch. It may then call `stop` from any thread.
class SplitTransfer {
 public:
  /// Receives the outcome exactly once, with the contract of `Job::moved`.
  using OnMoved = std::function<void(const Status&)>;

  SplitTransfer(std::shared_ptr<Connection> connection, std::shared_ptr<const Batch> batch,
                std::shared_ptr<const Lease> lease, bool urgent, uint64_t id, OnMoved on_moved)
      : trace_id(id),
        connection_(std::move(connection)),
        urgent_(urgent),
        batch_(std::move(batch)),
        lease_(std::move(lease)),
        on_moved_(std::move(on_moved)) {}
  virtual ~SplitTransfer() = default;

  /// Starts no more steps, and ends with `why` once no leg touches local memory.
  virtual void stop(const Status& why) = 0;

  /// The id of the whole transfer in the debug log, or 0.
  const uint64_t trace_id;

 protected:
  const std::shared_ptr<Connection> connection_;
  const bool urgent_;
  /// The batch and the callback are null once the transfer has ended. The lease is held until the
  /// link has finished with the last leg, which after a failure may be later.
  std::shared_ptr<const Batch> batch_;
  std::shared_ptr<const Lease> lease_;
  OnMoved on_moved_;
  Status failure_;
};

/// The part of a split transfer that crosses the link as one Job. `Fields` is what the `Owner`
/// keeps for each leg. When the link has finished with the leg, it calls the owner's `on_leg_moved`
/// on a backend's thread, or on the thread that submitted or stopped the leg.
template <class Owner, class Fields>
class Leg final : public Job,
                  public Fields,
                  public std::enable_shared_from_this<Leg<Owner, Fields>> {
 public:
  Leg(std::shared_ptr<Owner> transfer, Region taken) : owner(std::move(transfer)), slot(taken) {
    trace_id = owner->trace_id;
  }

  /// Sets what the link is to move.
  void load(std::shared_ptr<const Batch> batch, std::shared_ptr<const Lease> lease) {
    batch_ = std::move(batch);
    lease_ = std::move(lease);
  }
  void unload() { load(nullptr, nullptr); }

  const std::shared_ptr<Owner> owner;
  /// The leg's part of the bounce buffer. It is empty for a leg that bypasses the buffer.
  const Region slot;

 private:
  void moved(const Status& status) override {
    unload();
    owner->on_leg_moved(this->shared_from_this(), status);
  }
};

}  // namespace towline
