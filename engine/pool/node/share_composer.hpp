#pragma once

#include <towline/engine/pool/node/node_context.hpp>
#include <towline/engine/pool/node/resident_extents.hpp>
#include <towline/engine/pool/protocol/change_messages.hpp>

namespace towline::pooling {

/// Fills a node's share of a draft from other versions and drafts. It copies what the node has in
/// memory, and fetches the rest from other nodes. NodeServer makes one for each request, on a job
/// thread.
class ShareComposer {
 public:
  /// `request` must outlive the composer. Throws FormatError for runs that do not fit.
  ShareComposer(NodeContext& node, const ComposeShareRequest& request, Arc arc);

  /// Returns the bytes that the share needs, beside those that it shares with a source.
  uint64_t own_size() const { return own_size_; }

  /// Fills `resident`, which has `own_size` bytes, and then makes its memory the whole share.
  void fill(ResidentMemory& resident);
  /// Fills a share that is on disk only.
  void fill(ShareFile& file) const;

 private:
  struct ComposedSlot {
    uint64_t extent;
    /// The source's memory that is this slot, if any.
    std::optional<Span> shared = {};
  };

  /// Returns the memory that already holds all of the draft's extent, if the share may use it.
  std::optional<std::pair<ContentId, Span>> find_shareable(uint64_t extent) const;
  /// Fills these slots, which lie end to end in `into`.
  void fill_slots(std::span<const ComposedSlot> slots, const Memory& into) const;

  NodeContext& node_;
  const ComposeShareRequest& request_;
  /// Each source's runs, by the draft's extents, and what the node has of it.
  std::vector<std::map<uint64_t, Plan>> parts_;
  std::vector<ResidentExtents> residents_;
  std::vector<ComposedSlot> slots_;
  /// These keep the shared memory counted against the node's capacity.
  std::map<const Allocation*, Quota::ChargePtr> shared_charges_;
  uint64_t own_size_ = 0;
};

}  // namespace towline::pooling
