#pragma once

#include <any>
#include <atomic>
#include <memory>
#include <optional>

#include <towline/common/error.hpp>
#include <towline/storage/layout/layout.hpp>
#include <towline/storage/layout/plan_cache.hpp>
#include <towline/transport/backend/stray_writes.hpp>

// The work that the control layer hands to a backend.

namespace towline {

/// One exposure of memory. An agent never uses an id twice, so it is also the generation.
enum class GrantId : uint64_t {};

enum class Direction : uint8_t { kRead, kWrite };

class SharedBuffers;

/// How a grant can be reached, if that may take more than its keys. The owner says this of a grant
/// on a GPU, and of one in host memory that has too many gaps for the link.
struct Reachability {
  /// Why the link cannot reach it. Empty if it can.
  std::string obstacle;
  /// Null unless this side may be able to map it.
  std::shared_ptr<SharedBuffers> buffers;
  /// Whether any of it is in a GPU's memory.
  bool on_gpu = false;
};

/// The initiator's right to a peer's grant. Dropping the last reference tells the owner that this
/// side has nothing in flight, so hold one for as long as any request is unanswered.
struct Lease {
  GrantId grant{};
  bool writable = false;
  Layout layout;
  /// From `Link::import_keys`, if the link can reach the grant.
  std::any keys;
  /// Empty for host memory that the link reaches by its keys.
  std::optional<Reachability> reachability;
  /// Between this layout and a local one.
  mutable PlanCache plans;
  mutable StrayWrites stray_writes;
};

/// A set of a link's rails, a bit for each.
using Rails = uint64_t;
inline constexpr Rails kAllRails = ~Rails{0};

/// How a batch gets to or from the memory of devices.
struct DevicePath {
  /// Which sides go through their pinned ring.
  bool staged_here = false;
  bool staged_there = false;
  /// Whether the link itself touches a device's memory, as only a NIC can.
  bool needs_nic = false;
  /// The device that has the grant mapped, and reads it with no help from the link.
  Device* mapped_on = nullptr;

  bool is_staged() const { return staged_here || staged_there; }
};

/// Strided runs between local memory and one grant. Constant once a link has prepared it, and a
/// prepared transfer runs the same one many times.
struct Batch {
  Direction direction = Direction::kRead;
  GrantId grant{};
  Memory local;
  Plan plan;
  /// From `Link::prepare`: local registrations, and the rails nearest to the memory.
  std::any hold = {};
  Rails near = kAllRails;
  /// Empty when both sides are host memory.
  std::optional<DevicePath> passage = {};
  /// As in PlannedTransfer.
  bool once = false;

  bool reads() const { return direction == Direction::kRead; }
  bool needs_nic() const { return passage && passage->needs_nic; }
};

/// One run of a batch. A Backlog cuts it into slices.
class Job {
 public:
  virtual ~Job() = default;
  uint64_t trace_id = 0;

  /// Both hold for as long as a slice is out.
  const Batch& batch() const { return *batch_; }
  const std::shared_ptr<const Lease>& lease() const { return lease_; }

  /// A carrier that is no NIC calls this before it drops a slice whose batch needs one.
  void note_no_nic() { found_no_nic_ = true; }
  bool found_no_nic() const { return found_no_nic_; }

 protected:
  /// Called once, with no lock held: when every byte has landed, or after a failure when local
  /// memory is touched no more.
  virtual void moved(const Status& status) = 0;

  std::shared_ptr<const Batch> batch_;
  std::shared_ptr<const Lease> lease_;

 private:
  friend class Backlog;

  std::atomic<bool> found_no_nic_ = false;

  // The backlog's lock guards these.
  uint64_t sequence_ = 0;
  uint64_t bytes_left_ = 0;
  size_t slices_out_ = 0;
  Status failure_;
  bool urgent_ = false;
  bool ended_ = false;
};

/// A stretch of a job's plan. Moving it twice does no harm, once the first path has been fenced.
struct Slice {
  std::shared_ptr<Job> job;
  Plan::Cursor start;
  uint64_t bytes = 0;
  bool urgent = false;
  /// How many paths have given it up.
  int retries = 0;
};

/// Walks bytes of a batch in steps that are contiguous in local memory and in the grant.
/// The batch must outlive it.
class SegmentCursor {
 public:
  struct ContiguousSegment {
    std::span<std::byte> local;
    uint64_t remote;  ///< An offset into the grant.
  };

  struct SegmentOffsets {
    uint64_t local;
    uint64_t remote;
    uint64_t size;
  };

  SegmentCursor(const Batch& batch, Plan::Cursor start, uint64_t bytes)
      : batch_(&batch), cursor_(start), locator_(batch.local), left_(bytes) {}
  explicit SegmentCursor(const Slice& slice)
      : SegmentCursor(slice.job->batch(), slice.start, slice.bytes) {}

  bool done() const { return left_ == 0; }

  /// What is left of the plan's piece, which may cross spans.
  SegmentOffsets offsets() const {
    const Piece piece = cursor_.piece();
    const uint64_t size = std::min(piece.size, left_);
    return batch_->reads() ? SegmentOffsets{piece.destination, piece.source, size}
                           : SegmentOffsets{piece.source, piece.destination, size};
  }

  ContiguousSegment step() {
    const auto [local, remote, size] = offsets();
    const std::span bytes = locator_.at(local);
    return {bytes.first(std::min(size, bytes.size())), remote};
  }

  /// The span that holds the last step.
  const Span& span() const { return batch_->local.spans()[locator_.index()]; }

  /// Passes at most the size of the last step, or of the offsets.
  void advance(uint64_t size) {
    cursor_.advance(size);
    left_ -= size;
  }

 private:
  const Batch* batch_;
  Plan::Cursor cursor_;
  Memory::Locator locator_;
  uint64_t left_;
};

}  // namespace towline
