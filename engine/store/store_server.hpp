#pragma once

#include <map>

#include <towline/engine/base/quota.hpp>
#include <towline/engine/store/slab_allocator.hpp>
#include <towline/transport/agent.hpp>

namespace towline::pooling {

/// The server's side of `Store`: it holds this node's values for every store. Each node owns one,
/// and its services answer clients on the agent's worker threads. Any thread may use it.
class StoreServer {
 public:
  /// Takes memory for a store's slab, or throws ResourceError.
  using TakeMemory = std::function<Quota::ChargePtr(const std::string& name, uint64_t size)>;

  /// `memory` is the quota that `take` charges, and must outlive the server.
  StoreServer(Agent agent, const Quota& memory, TakeMemory take)
      : agent_(std::move(agent)), memory_(memory), take_(std::move(take)) {}

  /// Makes the service that answers one peer. The server must outlive it.
  std::unique_ptr<Service> make_service();

  /// Returns the total size of the slabs that hold nothing. They are kept for reuse until `trim`.
  uint64_t idle();
  void trim();
  /// Returns whether any store has a client on this node.
  bool is_used() { return !shards().empty(); }

 private:
  class StoreService;
  struct StoreShard;

  std::vector<std::shared_ptr<StoreShard>> shards();
  std::shared_ptr<StoreShard> open(const std::string& name);
  std::shared_ptr<Slab> make_slab(const std::string& name, uint64_t least);

  const Agent agent_;
  const Quota& memory_;
  const TakeMemory take_;
  std::mutex mutex_;
  std::map<std::string, std::weak_ptr<StoreShard>> shards_;
};

}  // namespace towline::pooling
