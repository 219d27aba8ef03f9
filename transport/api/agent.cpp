#include <shared_mutex>
#include <utility>

#include <towline/transport/agent.hpp>
#include <towline/transport/initiator/connection.hpp>
#include <towline/transport/target/server.hpp>

namespace towline {

/// The runtime, the target side and the connections of one agent. Only users' handles own this,
/// never a task or a callback, so no loop thread ever has to join itself.
class Agent::AgentState {
 public:
  explicit AgentState(AgentOptions options)
      : runtime_(std::make_shared<Runtime>(std::move(options))), server_(runtime_) {}

  Runtime& runtime() { return *runtime_; }
  Server& server() { return server_; }

  std::shared_ptr<Connection> connect(const Address& address) {
    runtime_->check_process();
    const std::shared_lock connecting(connecting_);
    server_.check_open();
    const auto connection = Connection::dial(runtime_, address);
    try {
      {
        const std::scoped_lock lock(mutex_);
        server_.check_open();
        std::erase_if(connections_, [](const auto& weak) { return weak.expired(); });
        connections_.push_back(connection);
      }
      connection->route().establish();
    } catch (...) {
      connection->close({Code::kCancelled, "the connection was abandoned"});
      throw;
    }
    return connection;
  }

  void close() {
    if (runtime_->control().inherited()) return;
    std::call_once(closed_, [&] {
      server_.close();
      std::unique_lock lock(mutex_);
      const auto connections = std::exchange(connections_, {});
      lock.unlock();
      for (const auto& weak : connections) {
        if (const auto live = weak.lock()) live->close({Code::kCancelled, "the agent was closed"});
      }
      const std::scoped_lock no_connects(connecting_);
      runtime_->stop();
      server_.revoke_all();
    });
  }

  static void destroy(AgentState* state) {
    // A forked child leaves its copy alone: the sockets and devices are still the parent's.
    if (state->runtime_->control().inherited()) return;
    const std::unique_ptr<AgentState> owned(state);
    owned->close();
  }

 private:
  std::shared_ptr<Runtime> runtime_;
  Server server_;
  std::once_flag closed_;
  std::shared_mutex connecting_;
  std::mutex mutex_;
  std::vector<std::weak_ptr<Connection>> connections_;
};

Agent::Agent(AgentOptions options)
    : state_(new AgentState(std::move(options)), AgentState::destroy) {}

const std::string& Agent::address() const { return state_->server().address(); }

const AgentOptions& Agent::options() const { return state_->runtime().options(); }

Grant Agent::expose(std::string name, TensorSet tensors, bool writable) const {
  Server& server = state_->server();
  if (writable) tensors.memory().note_write();
  return {{state_, &server}, server.expose(std::move(name), std::move(tensors), writable)};
}

void Agent::let_keys_outlive_grants() const { state_->runtime().let_keys_outlive_grants(); }

Peer Agent::connect(std::string_view address) const {
  return {state_, state_->connect(Address::parse(address))};
}

std::string Agent::next_notice(std::optional<Duration> timeout) const {
  state_->runtime().check_process();
  return state_->server().notices().take(timeout);
}

void Agent::serve(std::string name, ServiceFactory factory) const {
  state_->server().add_service(std::move(name), std::move(factory));
}

void Agent::serve_readers(std::string name, ServiceFactory factory) const {
  state_->server().add_service(std::move(name), std::move(factory), true);
}

AgentStats Agent::stats() const {
  AgentStats stats;
  AgentStats::for_each([](auto /*name*/, uint64_t& to, const auto& from) { to = from; }, stats,
                       state_->runtime().counters());
  return stats;
}

void Agent::close() const { state_->close(); }

}  // namespace towline
