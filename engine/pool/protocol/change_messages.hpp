#pragma once

#include <towline/common/units.hpp>
#include <towline/engine/pool/protocol/record.hpp>
#include <towline/storage/layout/changes/change_block.hpp>
#include <towline/transport/rpc/interface.hpp>

// These are the requests by which a version is made from others, and by which changes travel. They
// belong to `NodeApi`. VersionDraft, PublishedCopy and `read_changes` send them from any thread,
// and NodeServer answers them.

namespace towline::pooling {

/// Some bytes of another version or draft, and where they go in a new one.
struct ShareSource {
  VersionRecord record;
  /// The runs go from that record's offsets to the new version's.
  std::vector<Run> runs;
  /// If true, whole extents may stay in the memory that the node already has them in.
  bool may_be_shared = false;
};

/// Works like `ReserveShareRequest`, and fills the share from the sources. Where two give the
/// same byte, the later one's counts.
struct ComposeShareRequest {
  using Reply = rpc::NoReply;
  VersionRecord draft;
  std::string_view layout;
  std::vector<ShareSource> sources;
  /// If true, the share begins as a copy of `draft.previous`. The publishers then write to it, and
  /// report every difference with `AddChangesRequest`. Otherwise the share is complete.
  bool takes_changes = false;
};

/// Has the node add changes to its share of a draft, and keep them for readers. All offsets are the
/// version's, and no block or region leaves its extent.
struct AddChangesRequest {
  using Reply = rpc::NoReply;
  ContentId content{};
  std::vector<ChangeBlock> blocks;
  /// The publisher writes these regions densely, or some of their bytes.
  std::vector<Region> rewritten;
};

/// A `ChangeQuery`, for runs that each lie in one of the node's extents.
struct WantedChanges {
  ContentId since{};
  uint8_t width = 1;
  ChangeValues values = ChangeValues::kDifferences;
  /// With more changes than this, the reader would rather read densely.
  uint64_t most = 0;
  std::vector<Run> runs;
};

/// Asks for changes. The reply has an answer for each query, which is absent if the node does not
/// know the changes or they are too many.
struct ReadChangesRequest {
  using Reply = std::vector<std::optional<std::vector<ChangeBlock>>>;
  /// A request covers about this many of the version's bytes, so that a node prepares one answer
  /// while the last is on its way. A node refuses one that covers several times as many.
  static constexpr uint64_t kUsualBytes = 32 * kMiB;

  ContentId content{};
  std::vector<WantedChanges> queries;
};

}  // namespace towline::pooling
