#pragma once

#include <memory>
#include <string>

#include <towline/transport/grant.hpp>
#include <towline/transport/options.hpp>
#include <towline/transport/peer.hpp>
#include <towline/transport/service.hpp>
#include <towline/transport/stats.hpp>

namespace towline {

/// An agent is a process's end of the transport. Copies of this handle are the same agent, and any
/// thread may use one. The agent closes when `close` is called, or when its handles and all its
/// grants, peers and transfers are gone.
class Agent {
 public:
  /// Creates an agent, which listens unless `options.listen` is empty. Throws if the chosen backend
  /// cannot work.
  explicit Agent(AgentOptions options = {});

  /// Returns the address that peers pass to `connect`. It is empty if the agent does not listen.
  const std::string& address() const;
  /// Returns the options, as completed from the environment.
  const AgentOptions& options() const;

  /// Lets peers read `tensors`, and write them if `writable` is true. The grant keeps their memory
  /// alive. It covers the layout's padding, but neither its gaps nor any memory past its end.
  [[nodiscard]] Grant expose(std::string name, TensorSet tensors, bool writable = false) const;

  /// Connects to another agent. Blocks until the peer has proved the token and both sides have
  /// agreed on a backend.
  Peer connect(std::string_view address) const;

  /// Removes and returns the oldest notice that a peer's transfer left. Throws TimeoutError if none
  /// arrives in time.
  std::string next_notice(std::optional<Duration> timeout = std::nullopt) const;

  /// Answers peers' calls to the service `name`. If the services hold handles of this agent, they
  /// keep it alive, so call `close` when done.
  void serve(std::string name, ServiceFactory factory) const;
  /// Works like `serve`, for peers that have only the readers' token (see reader_token.hpp). After
  /// the first call, such peers are admitted and can read every grant that is not writable.
  void serve_readers(std::string name, ServiceFactory factory) const;

  AgentStats stats() const;

  /// Fails the transfers under way, revokes every grant, disconnects and joins the threads.
  void close() const;

 private:
  friend class Mesh;
  class AgentState;

  /// Makes each key last until its memory is freed or the agent closes, even after its grant has
  /// been revoked. This is for an agent whose peers trust each other.
  void let_keys_outlive_grants() const;

  std::shared_ptr<AgentState> state_;
};

}  // namespace towline
