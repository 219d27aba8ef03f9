#pragma once

#include <mutex>

#include <towline/transport/initiator/transfer_spec.hpp>
#include <towline/transport/io/loop.hpp>

namespace towline {

class Connection;
class SplitTransfer;

/// The state behind one Transfer. Any thread may use it.
///
/// While its memory is being moved or summed, only whoever does that can say when it is quiet, so
/// an abort is passed on. At any other time (gated, looking up the grant, awaiting the owner's
/// word) an abort ends it at once.
class Operation final : public Job,
                        public Transfer::Work,
                        public std::enable_shared_from_this<Operation> {
 public:
  enum class Goal : uint8_t { kMove, kPlanOnly };

  /// `options.after` is the connection's business.
  Operation(std::shared_ptr<Connection> connection, std::shared_ptr<TransferSpec> spec,
            RunOptions options, Goal goal);

  std::string_view grant() const { return grant_; }
  bool writes() const { return direction_ == Direction::kWrite; }
  const Event& ended() const { return ended_; }

  /// Starts the clock, if it has a timeout.
  void arm_deadline();

  /// Plans, and joins the backlog; or starts a pipeline or a reordering that does.
  void launch(std::shared_ptr<const Lease> lease);

  /// Ends with `why` as soon as memory is quiet, unless the work is complete first.
  void abort(const Status& why);
  /// Its grant is being revoked. Aborts, unless only the notice is left.
  void recall();
  void request_stop() override;
  void attend() override;

 private:
  enum class OperationPhase : uint8_t {
    kWaiting,
    kBusy,    ///< Being planned or summed.
    kQueued,  ///< In the backlog, a pipeline or a reordering.
    kEnded,
  };

  void moved(const Status& status) override;
  /// Creates a Pipeline or a Reordering in `made`, and gives it the lease. Returns why it could
  /// not.
  template <class Split>
  Status make_split(std::shared_ptr<Split>& made, bool urgent);
  void stop_moving(const Status& why);
  /// Sums one part on a worker, which others may then have.
  void checksum_later(const SegmentCursor& rest);
  void checksum(SegmentCursor rest);
  /// Lets go of local memory. False if it has been aborted, and so has now ended.
  bool release_memory(bool more_to_do);
  /// Asks the owner, and gives `then` the reply, or the reason why it could not be asked.
  template <class Request, class Then>
  void ask(const Request& request, const Then& then);
  void notify();
  /// Returns words such as "read 'w' from HOST:PORT".
  std::string describe() const;
  /// Says which transfer has failed, if there is memory for that.
  Status explain(const Status& failure) const;
  void finish(std::unique_lock<std::mutex> lock, const Status& status);

  const std::shared_ptr<Connection> connection_;
  const Direction direction_;
  const std::pmr::string grant_;
  const RunOptions options_;
  const Goal goal_;
  const Event ended_;
  /// When the transfer was submitted. It is set only if the debug log follows this transfer.
  Clock::time_point began_;
  std::optional<Timer> deadline_;  ///< Belongs to the control thread.

  std::atomic<bool> tiny_ = false;

  std::mutex mutex_;
  OperationPhase phase_ = OperationPhase::kWaiting;
  /// Only touched by whoever has made it busy or ended, as is the batch.
  std::shared_ptr<TransferSpec> spec_;
  /// The pipeline or reordering that moves the batch, if any. It is set before the phase is
  /// kQueued.
  std::optional<std::weak_ptr<SplitTransfer>> split_;
  bool has_moved_ = false;
  bool notifying_ = false;
  Status aborted_;
};

}  // namespace towline
