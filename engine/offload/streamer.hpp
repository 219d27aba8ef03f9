#pragma once

#include <towline/engine/model_state.hpp>
#include <towline/engine/offload/slot_ring.hpp>

namespace towline {

struct OffloadOptions {
  /// Where every tensor's values come from. Without one, the blocks' own move to host memory.
  std::shared_ptr<const Source> source = {};
  /// How many blocks to fetch ahead of the one that is running.
  size_t prefetch = 1;
  /// The paths of the modules to stream, in the order that they run.
  std::vector<std::string> blocks = {};
  /// Where the model is to run; by default, where its parameters are. The tensors that stay
  /// resident move there, and back on `detach`.
  std::optional<c10::Device> device = {};
};

/// Runs a model with only `prefetch + 1` of its blocks in memory. Any thread may call it, but one
/// block runs at a time.
///
/// A block's parameters have values between `enter` and `leave`, and are placeholders otherwise
/// (see Residency). Buffers, tensors outside the blocks and those that blocks share stay resident.
class Streamer {
 public:
  struct Stats : SlotRing::Stats {
    uint64_t blocks = 0;
    uint64_t slots = 0;
    /// Of one slot.
    uint64_t slot_bytes = 0;
    /// Of the tensors that are not streamed.
    uint64_t resident_bytes = 0;
  };

  /// With a source, the tensors may be on `meta`. If it throws, the model is unchanged.
  Streamer(const ModelState& model, OffloadOptions options);
  Streamer(Streamer&&) noexcept;
  /// As `detach(false)`.
  ~Streamer();

  const std::vector<std::string>& blocks() const;

  /// Waits for a block and gives its parameters their values. On a GPU it is the current stream
  /// that waits, and the block must run there. After an error it can be called again. A block that
  /// this thread entered and never left is left first.
  void enter(size_t block);

  /// Takes the values away, and frees the slot for the next fetch. Does nothing unless this thread
  /// is in `block`. Throws if `Residency::find_edit` finds a change, since that cannot be kept.
  void leave(size_t block);

  /// `body()`, between `enter` and `leave`.
  template <class Body>
  auto run(size_t block, Body&& body) {
    enter(block);
    try {
      if constexpr (std::is_void_v<decltype(body())>) {
        body();
        leave(block);
      } else {
        auto result = body();
        leave(block);
        return result;
      }
    } catch (...) {
      leave(block);
      throw;
    }
  }

  Stats stats() const;

  /// Ends the streaming, for good. With `restore`, or with no source, the blocks get their values
  /// back; otherwise they go to `meta`. It returns what went amiss without stopping it: a source
  /// that failed, which also leaves the blocks on `meta`, or a change that could not be kept.
  Status detach(bool restore = true);

 private:
  class State;

  std::unique_ptr<State> state_;
};

}  // namespace towline
