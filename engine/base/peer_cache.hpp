#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include <towline/common/process.hpp>
#include <towline/transport/agent.hpp>
#include <towline/transport/io/thread_pool.hpp>

namespace towline::pooling {

/// Whether a failure to use a node arose in this process, such as a want of memory or a closed
/// agent, and so says nothing about that node.
bool is_local_failure(const Status& why);

/// An agent's connections to a pool's nodes, made when they are first needed and again after a
/// loss. Any thread may use it.
class PeerCache {
 public:
  /// An empty address stands for `home`: the node that embeds the directory.
  PeerCache(Agent agent, std::string home) : agent_(std::move(agent)), home_(std::move(home)) {}
  ~PeerCache() { close(); }

  const Agent& agent() const { return agent_; }
  std::string resolve(const std::string& address) const {
    return address.empty() ? home_ : address;
  }

  /// The connection, if it is up.
  std::optional<Peer> find(const std::string& address);
  /// Ends when the connection is up, or cannot be made. Several are made at a time.
  Event dial(const std::string& address);
  /// Waits for `dial`.
  Peer connect(const std::string& address);

  /// Hangs up, and dials no more.
  void close();

  /// Warns that a node's work has gone to others, once for each time that it is lost. For a local
  /// failure the warning names no node as lost.
  void report_loss(const std::string& address, const Status& why);

 private:
  struct CachedPeer {
    std::optional<Peer> peer;
    std::optional<Event> dialing;
    bool loss_reported = false;
  };

  void run_dial(const std::string& address, const Event& done);

  const ProcessMark process_;
  const Agent agent_;
  const std::string home_;
  std::mutex mutex_;
  std::map<std::string, CachedPeer> peers_;
  std::atomic<bool> closed_ = false;
  std::atomic<bool> reported_local_failure_ = false;
  ThreadPool dialers_{"towline-dial", kMaxDialers};
};

}  // namespace towline::pooling
