#pragma once

#include <towline/storage/layout/adjacent.hpp>
#include <towline/transport/agent.hpp>

namespace towline {

/// Tensors by key on a pool's nodes, for data that is rewritten all the time. Unlike versions they
/// have no replicas, and reuse memory that stays registered on both sides.
///
/// The values last while any client of that name is connected. Copies are the same client, and any
/// thread may use one. A call that needs a lost node fails, and the next one reconnects.
class Store {
 public:
  /// Connects at once. Every client must list the same nodes, since a key's hash picks one.
  Store(Agent agent, std::string name, std::vector<std::string> nodes);

  /// Copies each tensor to the key that is its name, with its entry of `tags`. A key has its old
  /// value or its new one, whole, whatever fails.
  void put(const TensorSet& values, const std::vector<uint8_t>& tags) const;

  struct Batch {
    /// Contiguous and grouped by dtype, in the keys' order and named "0", "1" and so on. Their
    /// memory is reused once its allocation is dropped.
    TensorSet values;
    std::vector<uint8_t> tags;
    Adjacent adjacent;
  };

  /// A copy. Each `column` keys in a row lie end to end if they have one dtype.
  /// Throws NotFoundError.
  Batch get(const std::vector<std::string>& keys, size_t column = 1) const;

  /// Keys with no value are passed over.
  void erase(const std::vector<std::string>& keys) const;

  /// Disconnects. The agent stays open.
  void close() const;

 private:
  class State;

  std::shared_ptr<State> state_;
};

}  // namespace towline
