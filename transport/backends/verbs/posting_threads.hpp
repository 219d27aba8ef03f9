#pragma once

#include <towline/transport/backend/nic_locality.hpp>
#include <towline/transport/backends/verbs/bounce_ring.hpp>
#include <towline/transport/backends/verbs/completions.hpp>
#include <towline/transport/backends/verbs/work_chain.hpp>

namespace towline::verbs {

/// What all the rails of one local port share. It belongs to the thread of `loop`.
struct PostingPort {
  PostingPort(VerbsDevice& port, size_t port_index, Loop& thread)
      : device(port),
        index(port_index),
        loop(thread),
        bounce_pool(port),
        completions(port, port_index, thread),
        chain(port) {}

  VerbsDevice& device;
  const size_t index;
  Loop& loop;
  BouncePool bounce_pool;
  Completions completions;
  WorkChain chain;
};

/// The threads that post an agent's work requests and take their completions. Each port has one of
/// its own, which runs on the processors near it. If there are more ports than `most`, neighbours
/// share a thread. A thread starts when a rail first needs it, so a pure target has none.
///
/// `VerbsResources` owns this. Any thread may use it.
class PostingThreads {
 public:
  /// Both references outlive this object.
  PostingThreads(const std::vector<std::shared_ptr<VerbsDevice>>& devices,
                 const NicLocality& locality, size_t most);
  ~PostingThreads() { stop(); }

  PostingPort& port(size_t index);
  /// Joins the threads. Call it after every rail has been closed.
  void stop();

 private:
  size_t thread_of(size_t port) const { return port * loops_.size() / devices_.size(); }

  const std::vector<std::shared_ptr<VerbsDevice>>& devices_;
  const NicLocality& locality_;
  std::mutex mutex_;
  bool stopped_ = false;
  std::vector<std::unique_ptr<Loop>> loops_;
  std::vector<std::unique_ptr<PostingPort>> ports_;
};

}  // namespace towline::verbs
