#pragma once

#include <deque>

#include <towline/engine/base/peer_cache.hpp>
#include <towline/engine/pool/client/part_store.hpp>
#include <towline/engine/pool/options.hpp>
#include <towline/engine/pool/protocol/extent_map.hpp>
#include <towline/storage/layout/changes/change_block.hpp>
#include <towline/storage/layout/changes/change_finder.hpp>

namespace towline::pooling {

/// A publisher's copy of what it last published under one name with `delta`, with each tensor on
/// its own device. Adding a tensor compares it with the copy, and brings the copy up to date. The
/// pool client keeps it between publishes, and lends it to one at a time.
class PublishedCopy final : public PartStore {
 public:
  /// Returns the version that the copy equals, or 0 if there is none.
  ContentId content() const { return content_; }

  /// Begins a publish over a path of this `rate`. If that fails, destroy the copy.
  void begin(uint64_t rate);

  /// Sends the tensors to a draft. `plan` goes from the store's offsets to the draft's. If the
  /// draft `takes_changes`, it is a copy of its `previous` version, and gets only what differs from
  /// that. Returns the rate of the dense writes, or 0 if they were too short to tell.
  uint64_t send(PeerCache& peers, const ExtentMap& draft, const Plan& plan, bool takes_changes,
                const PublishOptions& options);

  /// Records that the draft that was sent has been committed.
  void finish(const VersionRecord& record);

 private:
  /// The bytes of one tensor that lie in one extent of the version.
  struct CopiedPiece {
    uint64_t extent;
    /// The runs go from the tensor's offsets to the version's, and their sources fill `bytes`.
    Plan plan;
    Region bytes;
    /// The piece's changes in this publish, or nothing if it must be sent densely.
    std::optional<std::vector<ChangeBlock>> changes = {};
  };

  struct CopiedTensor {
    std::shared_ptr<Allocation> memory;
    uint8_t width = 1;
    /// Where the tensor went in the last version. There are no pieces if it cannot be compared.
    Plan plan = {};
    std::vector<CopiedPiece> pieces = {};
  };

  /// One piece that is to be compared with its tensor's new values.
  struct PieceComparison {
    CopiedTensor* tensor;
    CopiedPiece* piece;
    Span now;
  };

  std::vector<uint64_t> store(std::span<const Layout::Entry* const> entries,
                              const Memory& from) override;
  /// Returns the tensor's copy from the last publish if it still fits, and else a new one.
  CopiedTensor& take_tensor(const Layout::Entry& entry, Device* device);
  void compare(std::span<const PieceComparison> comparisons);
  void compare(const PieceComparison& comparison, ChangeFinder& finder) const;
  /// Cuts a tensor into the pieces that `plan` puts in each extent.
  static void place(CopiedTensor& tensor, Plan plan, uint64_t extent_size);

  ContentId content_{};
  uint64_t rate_ = 0;
  /// The tensors of the last publish that have yet to be given again, by name.
  std::map<std::string, CopiedTensor> earlier_;
  /// This publish's tensors, in the order of the store's buffers.
  std::deque<std::pair<std::string, CopiedTensor>> tensors_;
  std::deque<ChangeFinder> finders_;
};

}  // namespace towline::pooling
