#pragma once

#include <functional>
#include <memory>
#include <mutex>

#include <towline/engine/model/ledger.hpp>
#include <towline/storage/memory/device.hpp>

namespace towline {

/// Keeps a model's requests and the changes to its weights apart, and knows which version the model
/// holds. All reloaders and streamers of one model share one. Any thread may call it.
///
/// Any number of requests may be open. New ones queue behind a change that is waiting for those to
/// end. But one that could be part of an open request joins it, or the two would deadlock:
///
/// - Anything joins a request that its own thread has open.
/// - On any thread, a call joins a request that is less deep, such as a hold or a `generate`, and a
///   submodule's call joins any request.
class ModelGuard {
 public:
  /// What a request calls, from the outside in. A submodule's depth is greater than `kModel`, and
  /// grows with each level.
  using Depth = int;
  static constexpr Depth kHold = 0;
  static constexpr Depth kPipeline = 1;
  /// A method that calls the whole model many times.
  static constexpr Depth kGenerate = 2;
  static constexpr Depth kModel = 3;

  /// Names an open request.
  using Ticket = uint64_t;

  /// A thread calls `drop_caches` before its first request after a change of any model.
  explicit ModelGuard(std::function<void()> drop_caches = {});
  ModelGuard(const ModelGuard&) = delete;
  ModelGuard& operator=(const ModelGuard&) = delete;
  ~ModelGuard();

  /// Opens a request, during which the weights are one version. With `makes_deferred`, one that
  /// joins none first makes the deferred changes. It throws IncompleteError if the model holds
  /// parts of two versions.
  Ticket enter(Depth depth, bool makes_deferred = true);
  /// The same, but only if this thread has a request open, and so it never waits.
  std::optional<Ticket> enter_nested(Depth depth);
  /// Opens one without waiting or checking, for work that is known to be part of a request which
  /// is under way.
  Ticket join(Depth depth);
  /// Any thread may end a request. A change also waits for the work that this thread's current
  /// streams have been given by now.
  void leave(Ticket ticket);
  /// Ends the latest request that this thread opened. Returns false if it has none.
  bool leave_latest();
  /// How many calls have begun: of the whole model, or of a part from outside any other call.
  uint64_t calls() const;
  /// Whether this thread has a `Change` of this model, or of one that shares its requests.
  bool is_changed_by_this_thread() const;

  /// Notes a device on which the model runs.
  void watch(Device* device);
  bool watches(Device* device) const;
  /// For models that have weights in common. From now on, the requests of each exclude the changes
  /// of both, and neither runs while one is torn.
  void share_with(ModelGuard& other);

  /// The right to change the weights, which one thread has at a time.
  class Change {
   public:
    /// Waits for any other change to end, while requests go on. Throws on a thread that has a
    /// request open.
    explicit Change(ModelGuard& guard);
    Change(const Change&) = delete;
    Change& operator=(const Change&) = delete;
    /// Admits the requests that have queued, before any later change.
    ~Change();

    /// Returns once no request is running, on any device. New ones throw `refusal`; or if that is
    /// ok, they queue.
    void shut(Status refusal = {});

   private:
    friend class ModelGuard;
    Change(ModelGuard& guard, std::adopt_lock_t /*taken*/) : guard_(guard) {}

    ModelGuard& guard_;
  };

  /// Leaves `change` for a later request to make, in place of any that `owner` left before. An
  /// empty one only takes that back.
  void defer(const void* owner, std::function<void()> change);
  /// Makes the deferred changes now, unless a request is open or a change is under way.
  void make_deferred_if_idle();

  /// The ledger, which is locked for as long as this lives.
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
  void make_deferred(Change& change);

  const std::function<void()> drop_caches_;
  std::shared_ptr<RequestTable> table_;
  Ledger ledger_;
};

}  // namespace towline
