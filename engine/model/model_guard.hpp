#pragma once

#include <functional>
#include <memory>
#include <mutex>

#include <towline/engine/model/ledger.hpp>
#include <towline/storage/memory/device.hpp>

namespace towline {

/// Keeps a model's requests from overlapping the changes to its weights, and knows which version
/// the model holds. All reloaders and streamers of one model share one guard. Any thread may call
/// it.
///
/// Any number of requests may be open. A change waits for the open requests to end, and new
/// requests queue behind the change. But a call that could be part of an open request joins that
/// request, because the two would otherwise deadlock:
///
/// - Any call joins a request that its own thread has open.
/// - On any thread, a call joins a request that is less deep, such as a hold or a `generate`, and
///   a submodule's call joins any request.
class ModelGuard {
 public:
  /// How far inside the model a request's call is. A submodule's depth is greater than `kModel`,
  /// and grows with each level.
  using Depth = int;
  static constexpr Depth kHold = 0;
  static constexpr Depth kPipeline = 1;
  /// The depth of a method that calls the whole model many times.
  static constexpr Depth kGenerate = 2;
  static constexpr Depth kModel = 3;

  /// Identifies an open request.
  using Ticket = uint64_t;

  /// A thread calls `drop_caches` before its first request after a change of any model.
  explicit ModelGuard(std::function<void()> drop_caches = {});
  ModelGuard(const ModelGuard&) = delete;
  ModelGuard& operator=(const ModelGuard&) = delete;
  ~ModelGuard();

  /// Opens a request, during which the weights are one version. With `makes_deferred`, a request
  /// that joins no other first makes the deferred changes. Throws IncompleteError if the model
  /// holds parts of two versions.
  Ticket enter(Depth depth, bool makes_deferred = true);
  /// Opens a request only if this thread has one open already, and so never waits.
  std::optional<Ticket> enter_nested(Depth depth);
  /// Opens a request without waiting or checking. Use it for work that is known to be part of a
  /// request which is under way.
  Ticket join(Depth depth);
  /// Ends a request, on any thread. A later change also waits for the work that this thread's
  /// current streams have been given so far.
  void leave(Ticket ticket);
  /// Ends the latest request that this thread opened. Returns false if it has none.
  bool leave_latest();
  /// Returns how many calls have begun. It counts calls of the whole model, and calls of a
  /// submodule that were made outside any other call.
  uint64_t calls() const;
  /// Returns true if this thread has a `ChangeScope` of this model, or of a model that shares its
  /// requests.
  bool is_changed_by_this_thread() const;

  /// Records a device on which the model runs, so that a change waits for that device's work.
  void watch(Device* device);
  bool watches(Device* device) const;
  /// Merges the requests of two models that have weights in common. From then on, the requests of
  /// each model exclude the changes of both, and neither runs while one holds parts of two
  /// versions.
  void share_with(ModelGuard& other);

  /// The right to change the weights, which one thread has at a time.
  class ChangeScope {
   public:
    /// Waits for any other change to end, while requests go on. Throws on a thread that has a
    /// request open.
    explicit ChangeScope(ModelGuard& guard);
    ChangeScope(const ChangeScope&) = delete;
    ChangeScope& operator=(const ChangeScope&) = delete;
    /// Admits the requests that have queued, ahead of any later change.
    ~ChangeScope();

    /// Blocks until no request is running on the host or on any device. New requests throw
    /// `refusal`, or queue if `refusal` is ok.
    void shut(Status refusal = {});

   private:
    friend class ModelGuard;
    ChangeScope(ModelGuard& guard, std::adopt_lock_t /*taken*/) : guard_(guard) {}

    ModelGuard& guard_;
  };

  /// Leaves `change` for a later request to make, and replaces any change that `owner` left before.
  /// An empty `change` only withdraws the earlier one.
  void defer(const void* owner, std::function<void()> change);
  /// Makes the deferred changes now, unless a request is open or a change is under way.
  void make_deferred_if_idle();

  /// Gives access to the ledger, and holds the guard's lock for as long as it lives.
  class LockedLedger {
   public:
    Ledger* operator->() const { return &ledger_; }

   private:
    friend class ModelGuard;
    LockedLedger(std::unique_lock<std::mutex> lock, Ledger& ledger)
        : lock_(std::move(lock)), ledger_(ledger) {}

    std::unique_lock<std::mutex> lock_;
    Ledger& ledger_;
  };
  LockedLedger ledger();
  /// Throws IncompleteError if the model holds parts of two versions.
  void check_whole();

 private:
  struct RequestTable;

  std::unique_lock<std::mutex> lock() const;
  Ticket admit(std::unique_lock<std::mutex>& held, Depth depth);
  void make_deferred(ChangeScope& change);

  const std::function<void()> drop_caches_;
  std::shared_ptr<RequestTable> table_;
  Ledger ledger_;
};

}  // namespace towline
