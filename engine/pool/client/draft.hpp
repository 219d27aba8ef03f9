#pragma once

#include <towline/engine/pool/client/client.hpp>
#include <towline/engine/pool/pool.hpp>

namespace towline::pooling {

/// Room on the nodes for a version that nobody can see yet. Unless it is committed, the nodes free
/// it when this is dropped or its process dies. One thread at a time.
class VersionDraft {
 public:
  /// `layout` is packed, and its first `tensors` entries are the tensors. `client` must outlive it.
  VersionDraft(PoolClient& client, const std::string& name, const Layout& layout, uint64_t tensors,
               const PublishOptions& options);

  const ExtentMap& extent_map() const { return *extent_map_; }

  /// Seals the shares, lists the version and applies the retention rule.
  VersionInfo commit();

 private:
  /// Sends `request` to the node of each share, and returns the first failure.
  template <class Request>
  Status call_holders(const Request& request);

  PoolClient& client_;
  const PublishOptions options_;
  std::unique_ptr<const ExtentMap> extent_map_;
  Directory::LeasedKeyPtr pin_;
};

/// Writes to every replica in a draft, and waits for that. `plan` goes from the offsets of `from`
/// to the version's. It need not be the draft's own process that does.
void write_draft(PeerCache& peers, const ExtentMap& extent_map, const Plan& plan,
                 const Memory& from, const PublishOptions& options);

}  // namespace towline::pooling
