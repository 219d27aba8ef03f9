#pragma once

#include <any>
#include <atomic>
#include <bitset>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include <towline/common/error.hpp>
#include <towline/storage/layout/layout.hpp>
#include <towline/storage/layout/plan_cache.hpp>
#include <towline/transport/backend/stray_writes.hpp>

// These types describe the work that the initiator hands to a backend. `TransferSpec` plans a
// `Batch` on the user's thread or on a worker. A `Job` runs it once under a `Lease`, which
// `Connection` makes on the control thread. The `Backlog` cuts the job into `Slice`s, which the
// backend's threads move.

namespace towline {

/// Identifies one exposure of memory. An agent never reuses an id, so it also serves as a
/// generation number.
enum class GrantId : uint64_t {};

enum class Direction : uint8_t { kRead, kWrite };

class PinnedMapping;
class SharedBuffers;

/// Says how a grant can be reached when its keys may not be enough. The target reports this for a
/// grant on a GPU, and for one in host memory that has too many gaps for the link.
struct Reachability {
  /// The reason why the link cannot reach the grant, or empty if it can.
  std::string obstacle;
  /// The grant's GPU buffers. This is null unless the initiator may be able to map them.
  std::shared_ptr<SharedBuffers> buffers;
  /// True if any of the grant is in a GPU's memory.
  bool on_gpu = false;
  /// True if the target will copy a write from a GPU of this host itself.
  bool fetches_writes = false;
};

/// The initiator's right to a peer's grant. Dropping the last reference tells the target that this
/// side has nothing in flight, so hold one for as long as any request is unanswered.
struct Lease {
  GrantId grant{};
  bool writable = false;
  Layout layout;
  /// The result of `Link::import_keys`, if the link can reach the grant.
  std::any keys;
  /// This is empty for host memory that the link reaches by its keys.
  std::optional<Reachability> reachability;
  /// The mapping of a grant that is shared host memory, for devices to read. It is otherwise null.
  std::shared_ptr<PinnedMapping> pinned;
  /// The cached plans between this layout and local ones.
  mutable PlanCache plans;
  mutable StrayWrites stray_writes;
};

/// A set of a link's rails, with one bit for each.
using Rails = std::bitset<256>;

/// A link's number for a pair of places, one in local memory and one at the peer. The link tells
/// the backlog which rails serve each.
enum class Affinity : uint32_t { kAnyRail };

/// A part of a plan that was measured when its batch was steered. The backlog cuts slices between
/// stretches, so it need not walk the plan under its lock.
struct Stretch {
  Plan::Cursor start;
  uint64_t bytes = 0;
  uint32_t pieces = 0;
  Affinity affinity = Affinity::kAnyRail;
};

/// Says how a batch gets to or from the memory of devices.
struct DevicePath {
  /// These are true if the initiator (here) or the target (there) goes through its pinned ring.
  bool staged_here = false;
  bool staged_there = false;
  /// True if the link itself touches a device's memory, which only a NIC can do.
  bool needs_nic = false;
  /// The device that has the grant mapped, and reads it with no help from the link.
  Device* mapped_on = nullptr;

  /// For a write that the target's GPU copies, this describes the local buffers.
  std::shared_ptr<const std::string> fetched_from = {};

  bool is_staged() const { return staged_here || staged_there; }
  bool is_mapped() const { return mapped_on != nullptr || fetched_from; }
};

/// A plan of strided runs between local memory and one grant. It is immutable once a link has
/// prepared it, and a prepared transfer runs the same batch many times.
struct Batch {
  Direction direction = Direction::kRead;
  GrantId grant{};
  Memory local;
  Plan plan;
  /// `Link::prepare` sets this to the local registrations.
  std::any hold = {};
  /// This is empty when both sides are host memory.
  std::optional<DevicePath> device_path = {};
  /// True if these bytes will not be read again, so that `shm` avoids mapping them.
  bool once = false;
  /// `Link::steer` sets these. Any stretches point into `plan` and cover all of it, and their own
  /// affinities then count.
  Affinity affinity = Affinity::kAnyRail;
  std::vector<Stretch> stretches = {};

  bool reads() const { return direction == Direction::kRead; }
  bool needs_nic() const { return device_path && device_path->needs_nic; }
};

/// One run of a batch. A Backlog cuts it into slices.
class Job {
 public:
  virtual ~Job() = default;
  /// The transfer's id in the debug log. It is 0 if the log was off when the transfer began.
  uint64_t trace_id = 0;

  /// The batch and the lease stay valid for as long as any slice is out.
  const Batch& batch() const { return *batch_; }
  const std::shared_ptr<const Lease>& lease() const { return lease_; }

  /// Records that a path without a NIC took a slice whose batch needs one. The path then drops the
  /// slice, and the transfer can start again through the staging rings.
  void note_no_nic() { found_no_nic_ = true; }
  bool found_no_nic() const { return found_no_nic_; }

 protected:
  /// The `Backlog` calls this once, with no lock held: when every byte has landed, or after a
  /// failure, when no slice touches local memory any more.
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

/// A slice is a part of a job's plan. Moving it twice does no harm, once the first path has been
/// fenced.
struct Slice {
  std::shared_ptr<Job> job;
  Plan::Cursor start;
  uint64_t bytes = 0;
  bool urgent = false;
  /// The number of times that the slice has been put back.
  int retries = 0;
  /// The batch's stretches that make up the slice, if it has any.
  std::span<const Stretch> stretches = {};

  Affinity affinity() const {
    return stretches.empty() ? job->batch().affinity : stretches.front().affinity;
  }
};

/// Walks the bytes of a batch in segments that are contiguous both in local memory and in the
/// grant. The batch must outlive the cursor.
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

  /// Returns the rest of the plan's current piece, which may cross spans of local memory.
  SegmentOffsets offsets() const {
    const Piece piece = cursor_.piece();
    const uint64_t size = std::min(piece.size, left_);
    return batch_->reads() ? SegmentOffsets{piece.destination, piece.source, size}
                           : SegmentOffsets{piece.source, piece.destination, size};
  }

  /// Returns the current segment, and does not advance.
  ContiguousSegment step() {
    const auto [local, remote, size] = offsets();
    const std::span bytes = locator_.at(local);
    return {bytes.first(std::min(size, bytes.size())), remote};
  }

  /// Returns the span of local memory that holds the last result of `step`.
  const Span& span() const { return batch_->local.spans()[locator_.index()]; }

  /// Advances by `size` bytes, which must not exceed what `step` or `offsets` last returned.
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
