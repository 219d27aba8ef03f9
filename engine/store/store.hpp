#pragma once

#include <towline/storage/layout/adjacent.hpp>
#include <towline/transport/agent.hpp>

namespace towline {

/// The result of `Store::get`.
struct StoreBatch {
  /// The values, named "0", "1" and so on in the keys' order. They are contiguous, and grouped by
  /// dtype. Their memory is reused once its allocation has been dropped.
  TensorSet values;
  std::vector<uint8_t> tags;
  /// The lists of values that lie end to end.
  Adjacent adjacent;
};

/// A client that keeps tensors by key on a pool's nodes, for data that is rewritten all the time.
/// Unlike versions, values have no replicas, and reuse memory that stays registered on both sides.
/// The Python bindings wrap it for TransferQueue.
///
/// The values last while any client of that name is connected. Copies are the same client. Any
/// thread may use one, and each call blocks until it is done. A call that needs a lost node fails,
/// and the next one reconnects.
class Store {
 public:
  /// Connects at once. Every client must list the same nodes, since a key's hash picks one.
  Store(Agent agent, std::string name, std::vector<std::string> nodes);

  /// Copies each tensor to the key that is its name, with its entry of `tags`. A key has its old
  /// value or its new one, whole, whatever fails.
  void put(const TensorSet& values, const std::vector<uint8_t>& tags) const;

  /// Returns a copy of the keys' values. Each run of `column` keys lies end to end in memory, if
  /// its values have one dtype. Throws NotFoundError if a key has no value.
  StoreBatch get(const std::vector<std::string>& keys, size_t column = 1) const;

  /// Erases the keys' values, and ignores keys that have none.
  void erase(const std::vector<std::string>& keys) const;

  /// Disconnects. The agent stays open.
  void close() const;

 private:
  struct StoreClient;

  std::shared_ptr<StoreClient> state_;
};

}  // namespace towline
