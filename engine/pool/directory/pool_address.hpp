#pragma once

#include <towline/engine/base/peer_cache.hpp>
#include <towline/engine/pool/directory/key_store.hpp>

namespace towline::pooling {

/// How a process finds a pool: "HOST:PORT" for the node that embeds the directory, or an
/// EtcdAddress.
class PoolAddress {
 public:
  /// Throws InvalidArgumentError.
  explicit PoolAddress(std::string_view written);

  const std::string& str() const { return written_; }
  /// For a PeerCache. Empty with etcd.
  std::string home() const;
  /// It does not connect yet. `peers` must outlive it.
  std::shared_ptr<KeyStore> open(PeerCache& peers) const;
  /// Throws unless the pool's other members could reach `agent`.
  void check_reachable(const Agent& agent) const;

 private:
  std::string written_;
};

}  // namespace towline::pooling
