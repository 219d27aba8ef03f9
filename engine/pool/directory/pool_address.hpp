#pragma once

#include <towline/engine/base/peer_cache.hpp>
#include <towline/engine/pool/directory/key_store.hpp>

namespace towline::pooling {

/// A pool's address, which says where its directory is. It is "HOST:PORT" of the node that embeds
/// the directory, or an EtcdAddress. Pool clients and joining nodes use it to open the KeyStore. It
/// is immutable, so any thread may use it.
class PoolAddress {
 public:
  /// Throws InvalidArgumentError if `written` is not a pool's address.
  explicit PoolAddress(std::string_view written);

  const std::string& str() const { return written_; }
  /// Returns the address of the node that embeds the directory, or "" with etcd.
  std::string home() const;
  /// Returns the directory's store, without connecting yet. `peers` must outlive the store.
  std::shared_ptr<KeyStore> open(PeerCache& peers) const;
  /// Throws unless the pool's other members could reach `agent`.
  void check_reachable(const Agent& agent) const;

 private:
  std::string written_;
};

}  // namespace towline::pooling
