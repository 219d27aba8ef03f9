#pragma once

#include <deque>
#include <set>

#include <towline/storage/layout/chunk.hpp>
#include <towline/transport/initiator/connection.hpp>
#include <towline/transport/initiator/split_transfer.hpp>

namespace towline {

/// A pipeline moves a batch that has a DevicePath. It cuts the batch into legs that take their
/// steps independently, so that the steps of different legs overlap:
///
///     gather into the source's ring  ->  the link  ->  scatter from the destination's ring
///
/// A side that the link can reach has no ring and no such step. A mapped read instead copies
/// from the mapping, and then confirms the lease. A mapped write has the target fetch each leg.
///
/// An Operation starts the pipeline, and the connection's Staging gives it slots. It belongs to the
/// device thread, but any thread may call `start`, `stop`, `on_leg_moved` and `post`.
class Pipeline final : public SplitTransfer, public std::enable_shared_from_this<Pipeline> {
  enum class PipelineStep : uint8_t {
    kGather,
    kLink,
    kScatter,
    kCopyMapped,
    kConfirmLease,
    kBeFetched
  };

  struct PipelineLegFields {
    /// The steps that have not been started.
    std::deque<PipelineStep> steps{PipelineStep::kLink};
    /// A staged leg moves `chunk`, and a mapped leg moves `mapped`. Any other leg moves the whole
    /// batch.
    std::optional<Chunk> chunk;
    Plan mapped;
    // These two flags describe the step that is running.
    bool touches_local = false;
    bool on_link = false;
    /// This is set if the target could not map the source of a write.
    bool is_unmapped = false;
  };

  using PipelineLeg = Leg<Pipeline, PipelineLegFields>;
  using LegPtr = std::shared_ptr<PipelineLeg>;

 public:
  using SplitTransfer::SplitTransfer;

  /// Hands the pipeline to the device thread. If this throws, the outcome is never reported.
  void start();
  void stop(const Status& why) override;
  /// Reports that a leg's step has ended. Any thread may call it.
  void on_leg_moved(const LegPtr& leg, const Status& status);
  bool post(Task task) { return loop_.post(std::move(task)); }

  // Staging calls the functions below.
  bool is_urgent() const { return urgent_; }
  GrantId grant() const { return grant_; }
  bool needs_remote_ring() const { return path_.staged_there; }
  /// Returns the size of the slot that the next leg needs, or 0 if there will be no more legs.
  uint64_t wanted_slot() const;
  void start_leg(Region slot);
  /// Stops the legs. With a `detour`, which says why the direct path does not work, the pipeline
  /// starts again through the rings once every leg has ended.
  void fail(const Status& why, const char* detour = nullptr);

 private:
  void begin();
  /// Starts the leg's next step, or ends the leg, given the outcome of its last step.
  void advance(const LegPtr& leg, const Status& last_step);
  void run_step(const LegPtr& leg, PipelineStep step);
  void copy_locally(const LegPtr& leg, const Plan& plan, const Memory& source,
                    const Memory& destination);
  void copy_at_target(const LegPtr& leg, const Plan& plan);
  void copy_mapped(const LegPtr& leg);
  void have_fetched(const LegPtr& leg);
  void cross_link(const LegPtr& leg);
  void hold_back_later_writes();
  /// Ends the transfer, or retries it, if no leg stands in the way.
  void settle();
  void retry_staged();
  /// Flushes the NIC's writes to devices and counts the bytes, once all have landed.
  void record_success() const;

  DeviceLoop& loop_ = connection_->runtime().devices();
  const bool reads_ = batch_->reads();
  const GrantId grant_ = batch_->grant;

  /// The local ring, if this side is staged.
  std::shared_ptr<const Batch> ring_;
  std::shared_ptr<void> loop_running_;
  /// This token holds back later writes to the grant while a failed write has legs on the link.
  std::shared_ptr<const void> stray_;

  DevicePath path_;
  Plan::Cursor cursor_;
  uint64_t unassigned_bytes_ = 0;
  std::set<LegPtr> legs_;
  /// This is set while the only failure so far is one that the rings would not have.
  const char* detour_ = nullptr;
};

}  // namespace towline
