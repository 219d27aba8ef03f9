#pragma once

#include <string>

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
  std::optional<Duration> timeout = {};
};

/// A copy under way, and the event of its end.
///
/// Ended well, its bytes are in the destination. Ended in any way, it touches local memory no more;
/// after a failure the destination is undefined. Dropping the handle lets the transfer run on.
class Transfer : public Event {
 public:
  /// `request_stop` must make `ended` end soon, from any thread.
  Transfer(const Event& ended, std::function<void()> request_stop)
      : Event(ended.read_only()), request_stop_(std::move(request_stop)) {}

  void set(Status) const = delete;

  /// Stops the transfer unless it has ended, and returns once its local memory is safe to reuse.
  void cancel() const {
    if (done()) return;
    request_stop_();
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
  std::function<void()> request_stop_;
};

}  // namespace towline
