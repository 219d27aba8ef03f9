#pragma once

#include <map>

#include <towline/engine/base/quota.hpp>
#include <towline/engine/store/slab_allocator.hpp>
#include <towline/transport/agent.hpp>

namespace towline::pooling {

/// A node's part of every store. Any thread may use it.
class StoreServer {
 public:
  /// Takes memory for a store's slab, or throws ResourceError.
  using TakeMemory = std::function<Quota::ChargePtr(const std::string& name, uint64_t size)>;

  /// `memory` is the quota that `take` takes from, and must outlive it.
  StoreServer(Agent agent, const Quota& memory, TakeMemory take)
      : agent_(std::move(agent)), memory_(memory), take_(std::move(take)) {}

  /// For one peer. The depot must outlive it.
  std::unique_ptr<Service> make_service();

  /// The bytes of the slabs that hold nothing. They are kept for reuse until `trim`.
  uint64_t idle();
  void trim();
  /// Whether any store has a client here.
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
