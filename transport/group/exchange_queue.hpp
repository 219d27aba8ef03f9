#pragma once

#include <deque>
#include <mutex>
#include <thread>

#include <towline/transport/group/mesh.hpp>

namespace towline {

/// Launches exchanges on NCCL without waiting for them, for the length of `Group::run_queued`.
/// While it exists, the mesh sends each exchange here. It is used on the collective's thread.
///
/// That thread may meanwhile wait for its GPU where Towline cannot see it. So a watchdog aborts
/// the communicator once the step has failed elsewhere, a rank has gone, or an exchange is overdue.
class ExchangeQueue {
 public:
  /// `mesh` and `members` must outlive the queue.
  ExchangeQueue(Mesh& mesh, const std::vector<int>& members, std::string step,
                std::shared_ptr<nccl::Communicator> communicator);
  ExchangeQueue(const ExchangeQueue&) = delete;
  ExchangeQueue& operator=(const ExchangeQueue&) = delete;
  /// Aborts the communicator, unless every exchange has been waited for.
  ~ExchangeQueue();

  /// The keys are places in `ranks`, which numbers them as the whole group does.
  void add(const std::vector<int>& ranks, const std::map<int, TensorSet>& send,
           const std::map<int, TensorSet>& receive);
  /// Waits until at most `most` exchanges are under way.
  void wait(size_t most = 0);

 private:
  struct QueuedExchange {
    /// This is null until the exchange has been launched.
    std::shared_ptr<const Mark> done;
    std::vector<TensorSet> tensors;
    /// The time at which every earlier exchange was first seen to have ended.
    Clock::time_point oldest_since;
  };

  /// Forgets the exchanges that have ended, and returns the number of the others.
  size_t reap();
  bool is_overdue();
  void check_failure();
  void watch(const std::stop_token& stop);

  Mesh& mesh_;
  const std::vector<int>& members_;
  const std::string step_;
  const std::shared_ptr<nccl::Communicator> communicator_;
  std::mutex mutex_;
  std::deque<QueuedExchange> pending_;
  bool timed_out_ = false;
  std::jthread watchdog_;
};

}  // namespace towline
