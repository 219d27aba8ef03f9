#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include <towline/common/process.hpp>
#include <towline/transport/agent.hpp>
#include <towline/transport/io/thread_pool.hpp>

namespace towline::pooling {

/// Returns whether a failure to use a node arose in this process, such as a lack of memory or a
/// closed agent. Such a failure says nothing about that node.
bool is_local_failure(const Status& why);

/// Keeps an agent's connections by address. It makes each when it is first needed, and again after
/// it is lost. Pool clients, nodes, stores and KV caches each own one.
///
/// Any thread may use it. Connections are made on its own "towline-dial" threads.
class PeerCache {
 public:
  /// In the calls below, an empty address stands for `home`, the node that embeds the directory.
  PeerCache(Agent agent, std::string home) : agent_(std::move(agent)), home_(std::move(home)) {}
  ~PeerCache() { close(); }

  const Agent& agent() const { return agent_; }
  std::string resolve(const std::string& address) const {
    return address.empty() ? home_ : address;
  }

  /// Returns the connection if it is up, and never dials.
  std::optional<Peer> find(const std::string& address);
  /// Starts connecting if that is needed. The event ends when the connection is up, or with the
  /// reason why it cannot be made. Dials to different addresses run at the same time.
  Event dial(const std::string& address);
  /// Dials, waits, and returns the connection.
  Peer connect(const std::string& address);

  /// Drops every connection, and makes later dials fail.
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
