#pragma once

#include <array>
#include <string>
#include <vector>

#include <towline/storage/layout/view.hpp>
#include <towline/transport/event.hpp>

namespace towline {

struct TransferOptions {
  /// Moves only these rows of each tensor: `remote_rows[i]` pairs with `local_rows[i]`.
  /// A side without a list takes part with all of its rows, in order.
  std::optional<Dims> remote_rows = {};
  std::optional<Dims> local_rows = {};
  /// The dimension that rows are counted along.
  int64_t dim = 0;
  /// Handed to the peer's `next_notice` once the data has landed.
  std::optional<std::string> notice = {};
  /// Nothing moves before this has ended. If it fails, so does the transfer.
  std::optional<Event> after = {};
  /// The deadline, counted from the call. A dead or frozen peer is an error without it too.
  /// As after a cancel, what only a stalled peer or path could finish is waited for until that
  /// error.
  std::optional<Duration> timeout = {};
  /// Whether it passes the transfers that are not. By default, those of up to 4 MiB are.
  std::optional<bool> urgent = {};
  /// Compares checksums of both sides once the data has landed, and before the notice is sent.
  /// A difference, from the path or from a source that changed meanwhile, is a ChecksumError.
  bool checksum = false;
};

/// A copy under way, and the event of its end.
///
/// Ended well, its bytes are in the destination. Ended in any way, it touches local memory no more;
/// after a failure the destination is undefined. Dropping the handle lets the transfer run on.
class Transfer : public Event {
 public:
  /// What carries a transfer out.
  class Work {
   public:
    virtual ~Work() = default;
    /// Makes the transfer end soon. From any thread.
    virtual void request_stop() = 0;
    /// The calling thread is about to sleep until the end, and may be of more use for a moment.
    virtual void attend() {}
  };

  /// The handle holds `keeper`.
  Transfer(const Event& ended, std::weak_ptr<Work> work, std::shared_ptr<const void> keeper = {})
      : Event(ended.read_only()), keeper_(std::move(keeper)), work_(std::move(work)) {}

  /// One that ends when all of `parts` have, with the first failure, led by any `context`.
  /// Cancelling it cancels them.
  static Transfer all(std::vector<Transfer> parts, std::string context = {});

  /// The same transfer, by a handle that also holds `keeper`.
  Transfer holding(std::shared_ptr<const void> keeper) const try {
    return {*this, work_,
            std::make_shared<std::array<std::shared_ptr<const void>, 2>>(
                std::array{keeper_, std::move(keeper)})};
  } catch (...) {
    cancel();  // The caller gets no handle to wait with.
    throw;
  }

  void set(Status) const = delete;

  /// As `Event::wait`. For a small transfer it first polls, for a tenth of a millisecond at most.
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

  /// Waits; and if the wait is interrupted, cancels before the exception leaves.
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
