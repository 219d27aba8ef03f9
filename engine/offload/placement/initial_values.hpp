#pragma once

#include <towline/engine/offload/options.hpp>
#include <towline/engine/offload/placement/partition.hpp>

namespace towline {

/// Supplies the initial values of a model's parts. They come from the source if there is one, and
/// otherwise from the model itself, after any `init` and `transform`.
///
/// Only the constructor of PlacedWeights uses this class, on the thread that makes the streamer. It
/// must ask for the parts in order, and for each part at most once. The parts and the options must
/// outlive this object.
///
/// Tensors on `meta` have memory only while they are needed, and are on `meta` again once this
/// object is destroyed.
class InitialValues {
 public:
  /// A transform decides the parts' layouts, so with a transform this makes every part at once and
  /// lays it out again. `host` is the kind of host memory in which parts are packed.
  InitialValues(const ModelState& model, Partition& parts, const OffloadOptions& options,
                Location host);

  /// Copies a part's values to the tensors of the same names in `into`.
  void fill(size_t part, const TensorSet& into);
  /// Returns a part's values, packed in a host allocation of their own.
  TensorSet take(size_t part);

 private:
  /// Calls `use` while the part's own tensors have values.
  void with_values(const ModelPart& part, const std::function<void()>& use,
                   std::optional<TensorSet> memory = std::nullopt) const;
  TensorSet transform(const ModelState& model, ModelPart& part) const;

  const Partition& parts_;
  const OffloadOptions& options_;
  const Location host_;
  /// With `init`, this handle keeps the tensors that are in no block off `meta`.
  std::shared_ptr<void> outside_blocks_;
  std::vector<TensorSet> transformed_;
};

}  // namespace towline
