#pragma once

#include <towline/engine/pool/client/client.hpp>
#include <towline/engine/pool/pool.hpp>
#include <towline/engine/pool/protocol/change_messages.hpp>

namespace towline::pooling {

/// Throws if a publish with these arguments could not succeed, so that it fails before any work.
void check_publish(const PoolClient& client, const std::string& name,
                   const PublishOptions& options);

/// Says what a draft is made from, if not from the publisher's writes alone.
struct DraftOrigin {
  /// The draft goes to the same nodes as this version, if it can.
  std::optional<VersionRecord> beside = {};
  /// With `delta`, the default is the name's newest version of the same layout.
  ContentId previous{};
  /// These have the meanings that they have in `ComposeShareRequest`.
  std::vector<ShareSource> sources = {};
  bool takes_changes = false;
};

/// Reserves room on the nodes for a version that nobody can see yet. Unless the draft is committed,
/// the nodes free it when this object is destroyed or its process dies. `Pool::publish` uses it on
/// the caller's thread, and only one thread at a time may.
class VersionDraft {
 public:
  /// Places the draft and reserves its shares. `layout` must be packed, and its first `tensors`
  /// entries are the tensors. `client` must outlive the draft.
  VersionDraft(PoolClient& client, const std::string& name, const Layout& layout, uint64_t tensors,
               const PublishOptions& options, DraftOrigin origin = {});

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

/// Returns the plans that write to each share, in the share's offsets. With `in_steps`, each plan
/// moves about kStepBytes, and otherwise a share has one.
std::map<uint32_t, std::vector<Plan>> plans_by_share(const ExtentMap& extent_map, const Plan& plan,
                                                     bool in_steps);

/// Writes to every replica of a draft but the `skipped` shares, and waits until that is done.
/// `plan` goes from the offsets of `from` to the version's. Any process may write, not only the one
/// that made the draft.
void write_draft(PeerCache& peers, const ExtentMap& extent_map, const Plan& plan,
                 const Memory& from, const PublishOptions& options,
                 const std::set<uint32_t>& skipped = {});

}  // namespace towline::pooling
