#pragma once

#include <memory>
#include <string>

#include <towline/transport/grant.hpp>
#include <towline/transport/options.hpp>
#include <towline/transport/peer.hpp>
#include <towline/transport/service.hpp>
#include <towline/transport/stats.hpp>

namespace towline {

/// A process's end of the transport. Copies are the same agent, and any thread may use one.
/// It closes when `close` is called, or when it and all its grants, peers and transfers are gone.
class Agent {
 public:
  /// Listens unless `options.listen` is empty. Throws when the chosen backend cannot work.
  explicit Agent(AgentOptions options = {});

  /// What peers pass to `connect`. Empty when the agent does not listen.
  const std::string& address() const;
  /// As completed from the environment.
  const AgentOptions& options() const;

  /// Lets peers read `tensors`, and write them if `writable`. The grant holds their memory.
  /// The layout's padding is part of the grant. Its gaps are not, nor is memory past its end.
  [[nodiscard]] Grant expose(std::string name, TensorSet tensors, bool writable = false) const;

  /// Blocks until the peer has proved the token and a backend has been agreed.
  Peer connect(std::string_view address) const;

  /// The oldest notice that a peer's transfer left. Throws TimeoutError when none comes in time.
  std::string next_notice(std::optional<Duration> timeout = std::nullopt) const;

  /// Answers peers' calls to `name`. If the services hold handles, call `close` when done.
  void serve(std::string name, ServiceFactory factory) const;
  /// The same for peers that have only the readers' token (see reader_token.hpp). From the first
  /// call on such peers are admitted, and can read every grant that is not writable.
  void serve_readers(std::string name, ServiceFactory factory) const;

  AgentStats stats() const;

  /// Fails the transfers under way, revokes every grant, disconnects and joins the threads.
  void close() const;

 private:
  friend class Mesh;
  class AgentState;

  /// From now on a key lasts until its memory is freed or the agent closes, even if its grant has
  /// been revoked. This is for an agent whose peers trust each other.
  void let_keys_outlive_grants() const;

  std::shared_ptr<AgentState> state_;
};

}  // namespace towline
