#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <towline/common/parse.hpp>
#include <towline/common/system.hpp>
#include <towline/common/wait.hpp>
#include <towline/engine/launch.hpp>
#include <towline/transport/io/client_socket.hpp>

namespace towline {
namespace {

template <class Call>
auto on_store(Call call) {
  try {
    return call();
  } catch (const c10::Error& error) {
    throw ConnectionError("the ranks' store failed: ", error.what_without_backtrace());
  }
}

class StoreRendezvous final : public Rendezvous {
 public:
  explicit StoreRendezvous(c10d::Store& store) : store_(store) {}

  void set(const std::string& key, const std::string& value) override {
    on_store([&] { store_.set(prefix_ + key, value); });
  }

  std::optional<std::string> find(const std::string& key) override {
    return on_store([&]() -> std::optional<std::string> {
      if (!store_.check({prefix_ + key})) return std::nullopt;
      return store_.get_to_str(prefix_ + key);
    });
  }

 private:
  c10d::Store& store_;
  const std::string prefix_ = "towline/";
};

std::string launcher_variable(const std::string& name) {
  std::string value = environment(name);
  if (value.empty())
    throw InvalidArgumentError(name, " is not set (start the ranks with torchrun)");
  return value;
}

template <class Number>
Number launcher_number(const std::string& name) {
  const std::string value = launcher_variable(name);
  if (const auto number = to_number<Number>(value)) return *number;
  throw InvalidArgumentError(name, " is ", quote(value), ", which is not a number in range");
}

/// Blocks until the store accepts connections. c10d would wait too, but cannot be interrupted.
void await_listener(const Address& address, Duration timeout) {
  const auto deadline = Clock::now() + timeout;
  while (true) {
    try {
      const ClientSocket probe(address, timeout);
      return;
    } catch (const ConnectionError& error) {
      if (Clock::now() >= deadline) {
        throw ConnectionError("cannot reach the ranks' store at ", address.str(), ": ",
                              error.what());
      }
    }
    pause_interruptibly(std::chrono::milliseconds(50));
  }
}

}  // namespace

Group join_group(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                 const GroupOptions& options) {
  StoreRendezvous rendezvous(*store);
  return {rendezvous, rank, size, options};
}

Group join_launched_group(const GroupOptions& options) {
  const int rank = launcher_number<int>("RANK");
  const int size = launcher_number<int>("WORLD_SIZE");
  c10d::TCPStoreOptions where;
  where.port = launcher_number<uint16_t>("MASTER_PORT");
  where.isServer = rank == 0 && environment("TORCHELASTIC_USE_AGENT_STORE") != "True";
  where.multiTenant = true;
  where.waitWorkers = false;
  where.timeout = std::chrono::ceil<std::chrono::milliseconds>(options.timeout);
  // The store is never destroyed. If rank 0 served a new store for a second group, a quicker rank
  // could still reach the old one.
  static const auto* const kStore = on_store([&] {
    const std::string host = launcher_variable("MASTER_ADDR");
    if (!where.isServer) await_listener({host, where.port}, options.timeout);
    return new c10::intrusive_ptr<c10d::Store>(c10::make_intrusive<c10d::TCPStore>(host, where));
  });
  return join_group(*kStore, rank, size, options);
}

}  // namespace towline
