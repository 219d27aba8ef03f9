#pragma once

#include <mutex>

#include <towline/transport/initiator/transfer_spec.hpp>
#include <towline/transport/io/loop.hpp>

namespace towline {

class Connection;
class SplitTransfer;

/// An operation is the state behind one Transfer, from its submission to its end. Connection
/// creates it on the user's thread, and launches it there or on a worker. The Backlog reports its
/// end on a backend's thread, and checksums are computed on workers. Any thread may use it.
///
/// While its memory is being moved or summed, only the code that does so knows when it has stopped,
/// so an abort is passed on to that code. While the operation waits for its gate, its lease or a
/// reply from the target, an abort ends it at once.
class Operation final : public Job,
                        public Transfer::Work,
                        public std::enable_shared_from_this<Operation> {
 public:
  enum class OperationGoal : uint8_t { kMove, kPlanOnly };

  /// The operation ignores `options.after`, which the connection waits for.
  Operation(std::shared_ptr<Connection> connection, std::shared_ptr<TransferSpec> spec,
            RunOptions options, OperationGoal goal);

  std::string_view grant() const { return grant_; }
  bool writes() const { return direction_ == Direction::kWrite; }
  const Event& ended() const { return ended_; }

  /// Starts the deadline's timer, if the transfer has a timeout.
  void arm_deadline();

  /// Plans the batch, and then queues it in the backlog, or starts a Pipeline or a Reordering for
  /// it.
  void launch(std::shared_ptr<const Lease> lease);

  /// Ends with `why` as soon as nothing touches local memory, unless the work is complete first.
  void abort(const Status& why);
  /// Aborts because the grant is being revoked, unless only the notice is left.
  void recall();
  void request_stop() override;
  void attend() override;

 private:
  enum class OperationPhase : uint8_t {
    kWaiting,
    kBusy,    ///< The batch is being planned or summed.
    kQueued,  ///< The batch is in the backlog, a pipeline or a reordering.
    kEnded,
  };

  void moved(const Status& status) override;
  /// Creates a Pipeline or a Reordering, and hands it the lease.
  template <class Split>
  std::shared_ptr<Split> make_split(bool urgent);
  void stop_moving(const Status& why);
  /// Sums the next part on a worker. Each part is a task of its own, so that other work gets its
  /// turn.
  void checksum_later(const SegmentCursor& rest);
  void checksum(SegmentCursor rest);
  /// Drops the references to local memory. Returns true if there is more to do. Otherwise, or if
  /// the operation has been aborted, it ends the operation and returns false.
  bool release_memory(bool more_to_do);
  /// Sends a request to the target, and calls `then` with the outcome, or with the reason why it
  /// could not be sent.
  template <class Request, class Then>
  void ask(const Request& request, const Then& then);
  void notify();
  /// Returns words such as "read 'w' from HOST:PORT".
  std::string describe() const;
  /// Prefixes a failure with the transfer's description, if there is memory for that.
  Status explain(const Status& failure) const;
  void finish(std::unique_lock<std::mutex> lock, const Status& status);

  const std::shared_ptr<Connection> connection_;
  const Direction direction_;
  const std::pmr::string grant_;
  const RunOptions options_;
  const OperationGoal goal_;
  const Event ended_;
  /// When the transfer was submitted. It is set only if the debug log follows this transfer.
  Clock::time_point began_;
  std::optional<Timer> deadline_;  ///< The timer belongs to the control thread.

  /// True if the batch is so small that a waiting thread should poll the link for it.
  std::atomic<bool> tiny_ = false;

  std::mutex mutex_;
  OperationPhase phase_ = OperationPhase::kWaiting;
  /// Only the thread that has made the phase kBusy or kEnded touches the spec and the batch.
  std::shared_ptr<TransferSpec> spec_;
  /// The pipeline or reordering that moves the batch, if any. It is set before the phase is
  /// kQueued.
  std::optional<std::weak_ptr<SplitTransfer>> split_;
  bool has_moved_ = false;
  bool notifying_ = false;
  Status aborted_;
};

}  // namespace towline
