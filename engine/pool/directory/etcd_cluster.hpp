#pragma once

#include <atomic>
#include <deque>

#include <towline/engine/pool/directory/etcd_member.hpp>
#include <towline/transport/options.hpp>

namespace towline::pooling {

/// Takes each request to a member of etcd that can serve it. Any thread may use it, and its waits
/// heed the thread's InterruptScope.
class EtcdCluster {
 public:
  /// It does not connect yet. Throws InvalidArgumentError if a file for TLS cannot be used.
  EtcdCluster(const EtcdAddress& address, const AgentOptions& options);

  /// The request must be safe to repeat, since a member that fails may have applied it.
  /// `action` ends the sentence "the user may not ...". Throws ConnectionError if no member can
  /// serve, and AccessError, NotFoundError or ResourceError if one refuses.
  Json call(std::string_view path, const Json& request, std::string_view action);

  /// Returns once the watch has news, or after `timeout`, or sooner. Throws as `call` does.
  void watch(const Json& request, Duration timeout);

 private:
  Json ask(HttpRequest request, std::string_view action);
  [[noreturn]] void throw_refusal(const EtcdMember& member, const EtcdReply& reply,
                                  std::string_view action) const;

  const std::string folder_;
  const std::string user_;
  /// How long one member has to answer.
  const Duration member_timeout_;
  /// How long an election is waited for, and how long one watch lasts.
  const Duration longest_wait_;
  std::deque<EtcdMember> members_;
  /// The member to ask first. It changes when that member fails.
  std::atomic<size_t> preferred_ = 0;
};

}  // namespace towline::pooling
