#pragma once

#include <span>

#include <towline/engine/model_state.hpp>
#include <towline/storage/layout/adjacent.hpp>

namespace towline {

/// Tensors of a model that move together.
struct ModelPart {
  /// A block's path; otherwise empty.
  std::string path;
  /// Under the names that the source has for them, if there is one.
  NamedTensors tensors;
  Adjacent adjacent;
  /// As the tensors came, and as they are packed.
  std::shared_ptr<const Layout> original;
  std::shared_ptr<const Layout> packed;

  /// Takes both layouts from `like`, which has a namesake of each tensor.
  void lay_out(const NamedTensors& like);
};

/// Sorts a model's tensors into its blocks and the rest.
///
/// A block's part holds its weights, unless they overlap a tensor that is not one of them. Weights
/// are parameters, and the buffers that quantised layers use: saved matrices of integers or bytes.
class Partition {
 public:
  /// `adjacent` holds patterns for `find_adjacent`, and `resident` is as in OffloadOptions.
  Partition(const ModelState& model, const std::vector<std::string>& blocks,
            const Layout* source = nullptr, const Adjacent& adjacent = {},
            const std::vector<std::string>& resident = {});

  /// The blocks, then the other tensors that belong in a checkpoint, then those that do not.
  std::span<ModelPart> all() { return parts_; }
  std::span<const ModelPart> all() const { return parts_; }
  std::span<const ModelPart> saved() const { return all().first(parts_.size() - 1); }
  std::span<const ModelPart> blocks() const { return all().first(parts_.size() - 2); }
  /// The tensors of the last two.
  NamedTensors outside_blocks() const;

 private:
  std::vector<ModelPart> parts_;
};

}  // namespace towline
