#pragma once

#include <filesystem>

#include <towline/engine/offload/block_stats.hpp>
#include <towline/engine/offload/options.hpp>

namespace towline {

class StreamerState;

/// Runs a model with only some of its blocks in memory. Any thread may call it, but one block runs
/// at a time.
///
/// A block's weights are in a slot between `enter` and `leave`, and again while autograd runs the
/// block's part of a backward pass. At other times those that were offloaded to host memory are
/// there, and others are placeholders, which have a shape and no values. Buffers, and weights that
/// are tied across blocks or lie in none, are never streamed.
class Streamer {
 public:
  struct Stats : BlockStats {
    uint64_t slots = 0;
    /// Of one slot.
    uint64_t slot_bytes = 0;
    /// Of the tensors that are not streamed.
    uint64_t resident_bytes = 0;
    /// Of the blocks, shards and cache in host memory.
    uint64_t host_bytes = 0;
    /// By block.
    std::vector<bool> streamed = {};
    std::vector<BlockStats> blocks = {};
  };

  /// With a source or `init`, the tensors may be on `meta`. If it throws, the model is unchanged.
  Streamer(const ModelState& model, const OffloadOptions& options);
  Streamer(Streamer&&) noexcept;
  /// Copies nothing, and waits for other ranks only in the all-gathers that it has begun. Blocks in
  /// host memory stay there, and other streamed ones go to `meta`.
  ~Streamer();

  const std::vector<std::string>& blocks() const;

  /// Waits for a block and gives its weights their slot. On a GPU it is the current stream that
  /// waits, and the block must run there. After an error it can be called again. A block that this
  /// thread entered and never left is left first.
  void enter(size_t block);

  /// Frees the slot for the next fetch, and makes autograd bring the block back for what leads to
  /// its `outputs`. Does nothing unless this thread is in `block`. A change to the weights is
  /// written back to host memory; if they came from elsewhere, it is dropped and this throws.
  void leave(size_t block, at::TensorList outputs = {});

  /// `body()`, between `enter` and `leave`. A result that is a tensor, or a list or tuple of them,
  /// is the block's outputs.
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
  /// It is done at once on the thread that runs the model, if that is between passes, and otherwise
  /// by the next `begin_pass`. After a failure no block runs until one of those has succeeded.
  void update(const std::shared_ptr<const Source>& source);

  /// An update for a model whose state may be more, or other, than the tensors that it began with.
  struct Update {
    /// It has a namesake of each tensor that is streamed.
    std::shared_ptr<const Source> blocks;
    /// Loads everything else, while no block can run.
    std::function<void()> load_rest;
  };
  /// The same, but `prepare` is called only when no pass is open, right before the change. If it
  /// throws, nothing has changed and the update is dropped.
  void update_with(std::function<Update()> prepare);

  /// These say when this thread is in a pass of the whole model. Passes nest, and each must be
  /// ended. They are the passes of the model's reloaders too.
  void begin_pass();
  void end_pass();
  /// The source in use, if there is one.
  std::shared_ptr<const Source> source() const;
  /// Its number, if it is a version in a pool.
  std::optional<uint64_t> version() const;

  /// Host copies of those of `tensors` that are the block's placeholders, or views of them.
  NamedTensors copy_values(size_t block, const NamedTensors& tensors);
  /// Makes one such tensor resident for good, outside the budget. It is for a weight that the model
  /// turns out to use outside its block.
  void keep_resident(size_t block, const at::Tensor& tensor);

  Stats stats() const;
  /// The latest runs and transfers, in the Trace Event Format, which Perfetto opens.
  void save_trace(const std::filesystem::path& path) const;

  /// Ends the streaming, for good. Each tensor that was packed gets a storage of its own and its
  /// strides back, on the device that it came from. Without `restore`, blocks that are not in host
  /// memory go to `meta` instead. It returns what went amiss without stopping it: a source that
  /// failed, which also leaves blocks on `meta`, or a change that could not be kept.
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
