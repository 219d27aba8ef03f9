#pragma once

#include <atomic>
#include <deque>

#include <towline/engine/pool/directory/etcd_member.hpp>
#include <towline/transport/options.hpp>

namespace towline::pooling {

/// Sends each request to a member of etcd that can serve it, and fails over to the other members.
/// The store that `open_etcd` returns owns one, and calls it on whichever thread uses the store.
/// Any thread may use it, and its waits heed the calling thread's InterruptScope.
class EtcdCluster {
 public:
  /// The constructor does not connect. Throws InvalidArgumentError if a file for TLS cannot be
  /// used.
  EtcdCluster(const EtcdAddress& address, const AgentOptions& options);

  /// Sends a request, and returns its answer. The request must be safe to repeat, since a member
  /// that fails may have applied it. `action` says what the request does. If etcd denies
  /// permission, the error reads "the user NAME may not ACTION". Throws ConnectionError if no
  /// member can serve, and AccessError, NotFoundError or ResourceError if one refuses.
  Json call(std::string_view path, const Json& request, std::string_view action);

  /// Blocks until the watch reports a change or `timeout` has passed, though it may return early.
  /// Throws as `call` does.
  void watch(const Json& request, Duration timeout);

 private:
  Json ask(HttpRequest request, std::string_view action);
  [[noreturn]] void throw_refusal(const EtcdMember& member, const EtcdReply& reply,
                                  std::string_view action) const;

  const std::string folder_;
  const std::string user_;
  /// How long one member has to answer.
  const Duration member_timeout_;
  /// The longest wait for etcd to elect a leader, and also the longest that one watch lasts.
  const Duration longest_wait_;
  std::deque<EtcdMember> members_;
  /// The member to ask first. It changes when that member fails.
  std::atomic<size_t> preferred_ = 0;
};

}  // namespace towline::pooling
