#pragma once

#include <filesystem>

#include <towline/engine/offload/block_stats.hpp>
#include <towline/engine/offload/options.hpp>

namespace towline {

class StreamerState;

/// Runs a model with only some of its blocks in memory. Any thread may call it, but only one block
/// runs at a time.
///
/// A block's weights are in a slot between `enter` and `leave`, and again while autograd runs the
/// block's part of a backward pass. At other times, weights that were offloaded to host memory
/// point there, and other weights are placeholders, which have a shape and no values. Weights that
/// are tied across blocks or lie in no block are never streamed. Nor are buffers, except the saved
/// matrices of integers or bytes that quantised layers use as weights.
class Streamer {
 public:
  struct Stats : BlockStats {
    uint64_t slots = 0;
    /// The size of one slot.
    uint64_t slot_bytes = 0;
    /// The bytes of the tensors that are not streamed.
    uint64_t resident_bytes = 0;
    /// The bytes of the blocks, shards and cache in host memory.
    uint64_t host_bytes = 0;
    /// Whether each block is streamed, and each block's own stats.
    std::vector<bool> streamed = {};
    std::vector<BlockStats> blocks = {};
  };

  /// With a source or `init`, the model's tensors may be on `meta`. If the constructor throws, the
  /// model is unchanged.
  Streamer(const ModelState& model, const OffloadOptions& options);
  Streamer(Streamer&&) noexcept;
  /// Copies nothing, and waits for other ranks only in the all-gathers that have begun. Blocks in
  /// host memory stay there, and the other streamed blocks go to `meta`.
  ~Streamer();

  const std::vector<std::string>& blocks() const;

  /// Waits for a block, and points its weights at their slot. On a GPU the current stream does the
  /// waiting, and the block must run on that stream. After an error, `enter` can be called again. A
  /// block that this thread entered and never left is left first.
  void enter(size_t block);

  /// Frees the slot for the next fetch, and makes autograd bring the block back for the nodes that
  /// lead to `outputs`. Does nothing unless this thread is in `block`. A change to the weights is
  /// written back to host memory. If the weights came from elsewhere, the change is dropped and
  /// this throws.
  void leave(size_t block, at::TensorList outputs = {});

  /// Calls `body()` between `enter` and `leave`. If the result is a tensor, or a list or tuple of
  /// tensors, those are the block's outputs.
  template <class Body>
  auto run(size_t block, Body&& body) {
    enter(block);
    try {
      if constexpr (std::is_void_v<decltype(body())>) {
        body();
        leave(block);
      } else {
        auto result = body();
        leave(block, tensors_in(result));
        return result;
      }
    } catch (...) {
      leave(block);
      throw;
    }
  }

  /// Takes every tensor's values from `source` from now on, but never changes them during a pass.
  /// If the caller is the thread that runs the model and no pass is open, the update is made at
  /// once. Otherwise the next `begin_pass` makes it. After a failure, no block runs until an
  /// `update` or a `begin_pass` has succeeded.
  void update(const std::shared_ptr<const Source>& source);

  /// An update for a model whose state may differ from the tensors that the streamer began with.
  struct Update {
    /// The new source, which has a tensor of the same name for each streamed tensor.
    std::shared_ptr<const Source> blocks;
    /// Loads everything else, while no block can run.
    std::function<void()> load_rest;
  };
  /// Works as `update` does, but calls `prepare` right before the change, when no pass is open. If
  /// `prepare` throws, nothing has changed and the update is dropped.
  void update_with(std::function<Update()> prepare);

  /// These two calls mark where this thread begins and ends a pass of the whole model. Passes nest,
  /// and each must be ended. The model's reloaders wait for the same passes.
  void begin_pass();
  void end_pass();
  /// Returns the source in use, or null if there is none.
  std::shared_ptr<const Source> source() const;
  /// Returns the source's version number, if the source is a version in a pool.
  std::optional<uint64_t> version() const;

  /// Returns host copies of those of `tensors` that are the block's placeholders, or views of them.
  NamedTensors copy_values(size_t block, const NamedTensors& tensors);
  /// Makes one of the block's placeholders resident for good, outside the budget. Use it for a
  /// weight that the model turns out to use outside its block.
  void keep_resident(size_t block, const at::Tensor& tensor);

  Stats stats() const;
  /// Writes the latest runs and transfers in the Trace Event Format, which Perfetto opens.
  void save_trace(const std::filesystem::path& path) const;

  /// Ends the streaming for good. Each tensor that was packed gets back its strides and a storage
  /// of its own, on the device that it came from. Without `restore`, blocks that are not in host
  /// memory go to `meta` instead. Returns any failure that did not stop the call, such as a change
  /// that could not be kept, or a source that failed, which leaves blocks on `meta`.
  Status detach(bool restore = true);

 private:
  template <class Result>
  static std::vector<at::Tensor> tensors_in(const Result& result) {
    std::vector<at::Tensor> found;
    const auto add = [&](const auto& part) {
      for (at::Tensor& tensor : tensors_in(part)) found.push_back(std::move(tensor));
    };
    if constexpr (std::is_same_v<Result, at::Tensor>) {
      found.push_back(result);
    } else if constexpr (requires { std::tuple_size<Result>::value; }) {
      std::apply([&](const auto&... parts) { (add(parts), ...); }, result);
    } else if constexpr (std::ranges::range<Result>) {
      for (const auto& part : result) add(part);
    }
    return found;
  }

  std::shared_ptr<StreamerState> state_;
};

}  // namespace towline
