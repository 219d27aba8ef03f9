#pragma once

#include <map>
#include <mutex>

#include <towline/engine/model/formula.hpp>
#include <towline/engine/source.hpp>

namespace towline {

/// A source that gives another source's tensors as a model's loader would make them. Any thread may
/// use it.
///
/// A tensor that has a recipe, or whose name the base source has, is read straight into its place.
/// A tensor that has a formula is computed on this source's own thread, while the inputs of the
/// next one arrive.
class RecordedSource final : public Source {
 public:
  /// Throws, naming the tensor, unless `base` has what the recipes and formulas need.
  RecordedSource(std::shared_ptr<const Source> base, Recipes recipes, Formulas formulas);

  const std::shared_ptr<const Source>& base() const { return base_; }

  /// An entry's offset is that of its first part in the base source, so that tensors which are
  /// packed in the order of their offsets are read in few runs.
  const Layout& layout() const override { return layout_; }
  std::string describe() const override { return base_->describe(); }
  Transfer read(TensorSet into, std::optional<Event> after) const override;
  uint64_t scratch_bytes(const Layout& wanted) const override;

 private:
  /// Tensors whose formulas' inputs are read together.
  struct FormulaBatch {
    std::vector<Layout::Entry> outputs;
    std::shared_ptr<const Layout> inputs;
    Recipes recipes;
  };

  /// The reads and computations that fill the tensors of one destination layout.
  struct ReadSchedule {
    std::shared_ptr<const Layout> direct;
    Recipes recipes;
    std::vector<FormulaBatch> batches;
    /// The size of the largest batch's inputs.
    uint64_t input_bytes = 0;
  };

  Layout make_layout() const;
  ReadSchedule make_schedule(const Layout& wanted) const;
  void fill(const ReadSchedule& schedule, const Memory& into, bool keeps_buffers) const;
  void compute(const FormulaBatch& batch, const TensorSet& inputs, const Memory& into) const;

  const std::shared_ptr<const Source> base_;
  const Recipes recipes_;
  const Formulas formulas_;
  const Layout layout_;
  /// Guards `schedules_`, which caches the schedule of each destination layout that is still alive.
  mutable std::mutex mutex_;
  mutable std::map<std::weak_ptr<const Layout>, std::shared_ptr<const ReadSchedule>,
                   std::owner_less<>>
      schedules_;
  /// The two buffers that receive inputs in turn. Streamed blocks reuse them, so that a NIC
  /// registers them once. Only the copier's thread touches them.
  mutable std::array<Memory, 2> buffers_;
  /// This member is last, so that its thread ends before the other members are destroyed.
  Copier copier_;
};

/// Reads a formula's inputs from `source`, and returns the formula's value on the host.
at::Tensor evaluate(const Source& source, const Formula& formula);

}  // namespace towline
