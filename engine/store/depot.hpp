#pragma once

#include <towline/engine/pool/node/shelf.hpp>

namespace towline::pooling {

/// A node's part of every store. Any thread may use it.
class Depot {
 public:
  /// Slabs count against the shelf's capacity.
  Depot(Agent agent, Shelf& shelf) : agent_(std::move(agent)), shelf_(shelf) {}

  /// For one peer. The depot must outlive it.
  std::unique_ptr<Service> make_service();

  /// The bytes of the slabs that hold nothing. They are kept for reuse until `trim`.
  uint64_t idle();
  void trim();
  /// Whether any store has a client here.
  bool is_used() { return !rooms().empty(); }

 private:
  class Clerk;
  class Room;
  struct Slab;

  std::vector<std::shared_ptr<Room>> rooms();
  std::shared_ptr<Room> open(const std::string& name);
  std::shared_ptr<Slab> make_slab(const std::string& name, uint64_t least);

  const Agent agent_;
  Shelf& shelf_;
  std::mutex mutex_;
  std::map<std::string, std::weak_ptr<Room>> rooms_;
};

}  // namespace towline::pooling
