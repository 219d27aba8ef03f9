#pragma once

#include <mutex>

#include <towline/storage/layout/tensor_set.hpp>
#include <towline/transport/runtime.hpp>
#include <towline/transport/transfer.hpp>

namespace towline {

/// The state behind one Transfer. Any thread may use it.
///
/// While a link has its batch, only the link can say when memory is quiet, so an abort is passed
/// on. At any other time (gated, looking up the grant, sending the notice) an abort ends it at
/// once.
class Operation : public std::enable_shared_from_this<Operation> {
 public:
  struct Request {
    Direction direction;
    std::string grant;
    TensorSet local;
    TransferOptions options;
  };

  Operation(std::shared_ptr<Runtime> runtime, std::string peer, Request request);

  const std::string& grant() const { return grant_; }
  const TransferOptions& options() const { return options_; }
  const Event& ended() const { return ended_; }

  /// Starts the clock, if the request has a timeout.
  void arm_deadline();

  /// Plans and submits. If every byte lands, calls `landed`, which must lead to `end`.
  void launch(Link& link, std::shared_ptr<const Lease> lease, Task landed);

  /// Ends with `why` as soon as memory is quiet, unless the work is complete first.
  void abort(Status why);

  /// Ends now. No link may have the batch.
  void end(const Status& status);

 private:
  enum class Stage : uint8_t { kWaiting, kMoving, kEnded };

  Plan plan(const Layout& local, const Lease& lease);
  void moved(const Status& status, const Task& landed);
  void finish(std::unique_lock<std::mutex> lock, const Status& status);

  const std::shared_ptr<Runtime> runtime_;
  const std::string peer_;
  const Direction direction_;
  const std::string grant_;
  TransferOptions options_;
  const Event ended_;
  std::optional<Timer> deadline_;  ///< Belongs to the control thread.

  std::mutex mutex_;
  Stage stage_ = Stage::kWaiting;
  TensorSet local_;
  Status aborted_;
  Link::Cancel cancel_;
};

}  // namespace towline
