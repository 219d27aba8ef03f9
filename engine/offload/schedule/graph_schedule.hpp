#pragma once

#include <towline/engine/offload/placement/block_store.hpp>
#include <towline/engine/offload/stats/block_run.hpp>

namespace towline {

/// Fetches blocks from pinned memory in a way that a CUDA graph can record. SlotRing hands its work
/// over when a stream first captures a block, and calls the schedule on whichever thread holds the
/// streamer's lock. Passes outside a graph use it too from then on, because a replay fills the
/// slots with no word to the host.
///
/// Every copy is queued by the calling thread. While a block runs, a second stream copies the next
/// streamed block, or its share of that if resident blocks lie between. The two streams join after
/// each block, since a capture may end there.
class GraphSchedule {
 public:
  /// `slots` has each block's slot, or empty memory for a resident block. The store must hold the
  /// blocks' only copies, and outlive the schedule.
  GraphSchedule(HostStore& store, std::vector<Memory> slots, Device& device);
  GraphSchedule(const GraphSchedule&) = delete;
  GraphSchedule& operator=(const GraphSchedule&) = delete;
  /// Waits for the work that was queued outside any graph.
  ~GraphSchedule();

  /// Has the block in its slot for the stream's later work, and returns the slot.
  const Memory& acquire(BlockRun run, Stream& stream);

  /// Queues a copy of `parts` of the block's slot to the store, or of all of it if there are none.
  void write_back(size_t block, Stream& stream, std::span<const Region> parts);

  /// Joins the two streams. `stream` must be the one that the block was acquired on.
  void release(Stream& stream);

  /// Forgets what has been fetched ahead.
  void discard() { ahead_.reset(); }

 private:
  /// The first `bytes` of a block, which were copied for a later run of the same capture or pass.
  struct FetchedAhead {
    size_t block;
    std::optional<uint64_t> capture;
    uint64_t bytes = 0;
  };

  uint64_t size_of(size_t block) const { return store_.copy_of(block).size(); }
  void fetch(size_t block, Region bytes, Stream& stream) const;
  void fetch_ahead(BlockRun run, Stream& stream);

  HostStore& store_;
  const std::vector<Memory> slots_;
  const std::shared_ptr<Stream> copies_;
  std::optional<uint64_t> capture_;
  std::optional<FetchedAhead> ahead_;
  bool is_forked_ = false;
  /// The end of the last run outside a graph. The next such run may be on another stream.
  std::shared_ptr<const Mark> last_run_;
};

}  // namespace towline
