#pragma once

#include <array>
#include <string>
#include <vector>

#include <towline/storage/layout/view.hpp>
#include <towline/transport/event.hpp>

namespace towline {

struct TransferOptions {
  /// If these are given, only these rows of each tensor move, and `remote_rows[i]` pairs with
  /// `local_rows[i]`. A side without a list takes part with all of its rows, in order.
  std::optional<Dims> remote_rows = {};
  std::optional<Dims> local_rows = {};
  /// The dimension that rows are counted along.
  int64_t dim = 0;
  /// The bytes that the peer's `next_notice` returns once the data has landed.
  std::optional<std::string> notice = {};
  /// Nothing moves before this event has ended. If the event fails, so does the transfer.
  std::optional<Event> after = {};
  /// The deadline, counted from the call. A dead or frozen peer is an error even without one. Work
  /// that only a stalled peer or path could finish is waited for until that error, as it is after a
  /// cancel.
  std::optional<Duration> timeout = {};
  /// True if the transfer goes ahead of the transfers that are not urgent. By default, a transfer
  /// of up to 4 MiB is urgent.
  std::optional<bool> urgent = {};
  /// If true, the checksums of both sides are compared once the data has landed, and before the
  /// notice is sent. A difference is a ChecksumError, whether the path caused it or the source
  /// changed meanwhile.
  bool checksum = false;
};

/// A transfer is a copy that is under way, and the event of its end.
///
/// Once it has succeeded, its bytes are in the destination. Once it has ended in any way, it no
/// longer touches local memory. After a failure the destination is undefined. Dropping the handle
/// lets the transfer run on.
class Transfer : public Event {
 public:
  /// The interface of the object that carries a transfer out.
  class Work {
   public:
    virtual ~Work() = default;
    /// Makes the transfer end soon. Any thread may call it.
    virtual void request_stop() = 0;
    /// This is called by a thread that is about to sleep until the transfer ends. It may use that
    /// thread for a moment to make progress.
    virtual void attend() {}
  };

  /// Creates a handle that keeps `keeper` alive.
  Transfer(const Event& ended, std::weak_ptr<Work> work, std::shared_ptr<const void> keeper = {})
      : Event(ended.read_only()), keeper_(std::move(keeper)), work_(std::move(work)) {}

  /// Returns a transfer that ends when all of `parts` have ended. It fails with the first failure,
  /// whose message is prefixed by any `context`. Cancelling it cancels the parts.
  static Transfer all(std::vector<Transfer> parts, std::string context = {});

  /// Returns another handle to the same transfer, which also keeps `keeper` alive.
  Transfer holding(std::shared_ptr<const void> keeper) const try {
    return {*this, work_,
            std::make_shared<std::array<std::shared_ptr<const void>, 2>>(
                std::array{keeper_, std::move(keeper)})};
  } catch (...) {
    cancel();  // The caller gets no handle to wait with.
    throw;
  }

  void set(Status) const = delete;

  /// Works like `Event::wait`. For a small transfer it first polls, for at most a tenth of a
  /// millisecond.
  void wait(std::optional<Duration> timeout = std::nullopt) const {
    if (const auto work = work_.lock()) work->attend();
    Event::wait(timeout);
  }

  /// Makes the transfer end soon, and does not wait for that.
  void request_stop() const {
    if (const auto work = done() ? nullptr : work_.lock()) work->request_stop();
  }

  /// Stops the transfer unless it has ended, and returns once its local memory is safe to reuse.
  void cancel() const {
    if (done()) return;
    request_stop();
    static_cast<void>(outcome());
  }

  /// Waits for the end. If the wait is interrupted, this cancels the transfer before it rethrows.
  void finish() const {
    try {
      wait();
    } catch (...) {
      cancel();
      throw;
    }
  }

 private:
  std::shared_ptr<const void> keeper_;
  std::weak_ptr<Work> work_;
};

}  // namespace towline
