#pragma once

#include <span>

#include <towline/engine/model_state.hpp>
#include <towline/storage/layout/adjacent.hpp>

namespace towline {

/// A group of a model's tensors that move together.
struct ModelPart {
  /// The block's path, or empty if this part is not a block.
  std::string path;
  /// The part's tensors, under the source's names for them if there is a source.
  NamedTensors tensors;
  Adjacent adjacent;
  /// The tensors' layout as the model gave them, and their layout once they are packed.
  std::shared_ptr<const Layout> original;
  std::shared_ptr<const Layout> packed;

  /// Sets both layouts from `like`, which has a tensor of the same name for each of `tensors`.
  void lay_out(const NamedTensors& like);
};

/// Sorts a model's tensors into one part for each block, and two parts for the rest. PlacedWeights
/// and `initialize` each make one on their caller's thread. It has no lock of its own.
///
/// A block's part holds the block's weights, except those that overlap a tensor outside the part.
/// Weights are the parameters, and the buffers that quantised layers use, which are saved matrices
/// of integers or bytes.
class Partition {
 public:
  /// `adjacent` holds patterns for `find_adjacent`, and `resident` is as in OffloadOptions.
  Partition(const ModelState& model, const std::vector<std::string>& blocks,
            const Layout* source = nullptr, const Adjacent& adjacent = {},
            const std::vector<std::string>& resident = {});

  /// Returns the blocks, then a part with the other tensors that belong in a checkpoint, then a
  /// part with the tensors that do not.
  std::span<ModelPart> all() { return parts_; }
  std::span<const ModelPart> all() const { return parts_; }
  std::span<const ModelPart> saved() const { return all().first(parts_.size() - 1); }
  std::span<const ModelPart> blocks() const { return all().first(parts_.size() - 2); }
  std::span<const ModelPart> rest() const { return all().last(2); }
  /// Returns the tensors of the two parts in `rest`.
  NamedTensors outside_blocks() const;

 private:
  std::vector<ModelPart> parts_;
};

}  // namespace towline
