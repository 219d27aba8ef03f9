#pragma once

#include <towline/engine/offload/options.hpp>
#include <towline/engine/offload/placement/partition.hpp>

namespace towline {

/// Gives the first values of a model's parts: the source's, or the model's own after any `init`
/// and `transform`. Ask for the parts in order, each once at most. One thread at a time.
///
/// Tensors on `meta` have memory only while they are needed, and are on `meta` again once this has
/// gone. The parts and the options must outlive it.
class InitialValues {
 public:
  /// A transform decides the layouts, so with one this makes every part at once and lays it out
  /// anew. `host` is where parts are packed in host memory.
  InitialValues(const ModelState& model, Partition& parts, const OffloadOptions& options,
                Location host);

  /// Copies a part's values to tensors of the same names.
  void fill(size_t part, const TensorSet& into);
  /// A part, packed in host memory of its own.
  TensorSet take(size_t part);

 private:
  /// Gives host memory to those of the tensors that are on `meta`, for as long as it lives: new
  /// memory, or their namesakes' in `memory`.
  class TemporaryStorage {
   public:
    explicit TemporaryStorage(NamedTensors tensors, std::optional<TensorSet> memory = std::nullopt);
    TemporaryStorage(const TemporaryStorage&) = delete;
    TemporaryStorage& operator=(const TemporaryStorage&) = delete;
    ~TemporaryStorage();

   private:
    NamedTensors tensors_;
  };

  /// Calls `use` while the part's own tensors have values.
  void with_values(const ModelPart& part, const std::function<void()>& use,
                   std::optional<TensorSet> memory = std::nullopt) const;
  TensorSet transform(const ModelState& model, ModelPart& part) const;

  const Partition& parts_;
  const OffloadOptions& options_;
  const Location host_;
  std::optional<TemporaryStorage> outside_blocks_;
  std::vector<TensorSet> transformed_;
};

}  // namespace towline
