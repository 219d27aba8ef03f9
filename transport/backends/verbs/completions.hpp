#pragma once

#include <mutex>
#include <unordered_map>

#include <towline/common/error.hpp>
#include <towline/transport/backends/verbs/device.hpp>
#include <towline/transport/io/loop.hpp>

namespace towline::verbs {

/// Receives the completions of one queue pair, on the port's posting thread.
class CompletionSink {
 public:
  virtual ~CompletionSink() = default;
  /// Takes one completion. It must not post work requests.
  virtual void complete(const ibv_wc& completion) = 0;
  /// Runs once the completions that were waiting have all been taken.
  virtual void resume() = 0;
};

/// The completion queues that all of a port's initiating queue pairs share, whatever their peer.
/// One channel serves them all, so a peer costs no descriptor. Each queue has room for every
/// request of its queue pairs, since an error completes even those that were not signalled.
///
/// Any thread may call `reserve_room`. The rest belongs to the port's posting thread.
class Completions {
 public:
  Completions(VerbsDevice& device, size_t port_index, Loop& loop);

  /// Returns a completion queue that has room for one more queue pair for as long as the result
  /// lives. It may block to make a queue.
  std::shared_ptr<ibv_cq> reserve_room();

  /// Returns the `wr_id` that sends completions to `sink`.
  uint64_t add(std::shared_ptr<CompletionSink> sink);
  /// Drops any further completions with this id. Some providers keep them after their queue pair
  /// has been destroyed.
  void remove(uint64_t id) { sinks_.erase(id); }
  /// Stops waiting for completions, so that the loop can stop.
  void close() { watch_.close(); }

 private:
  struct SinkEntry {
    std::shared_ptr<CompletionSink> sink;
    bool is_due = false;
  };

  struct SharedQueue;

  void on_readable();
  void drain(ibv_cq* queue);

  VerbsDevice& device_;
  /// Each port has another interrupt vector, since the drivers give vector 0 of every NIC to one
  /// core.
  const int vector_;
  const std::shared_ptr<ibv_comp_channel> channel_;
  Watch watch_;
  std::unordered_map<uint64_t, SinkEntry> sinks_;
  uint64_t last_id_ = 0;
  /// The sinks that have taken completions, and have not been resumed.
  std::pmr::vector<uint64_t> due_{reserve()};

  std::mutex mutex_;
  std::vector<std::shared_ptr<SharedQueue>> queues_;
};

}  // namespace towline::verbs
