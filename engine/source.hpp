#pragma once

#include <towline/storage/layout/packing.hpp>
#include <towline/storage/layout/recipe.hpp>
#include <towline/storage/layout/tensor_set.hpp>
#include <towline/transport/copier.hpp>
#include <towline/transport/transfer.hpp>

namespace towline {

/// Named tensors that do not change, and can be read at any time. Any thread may use one.
class Source {
 public:
  virtual ~Source() = default;

  virtual const Layout& layout() const = 0;

  /// For messages: "version 3 of 'gpt2' at node0:7700".
  virtual std::string describe() const = 0;

  /// Fills each tensor of `into` from its namesake, once `after` has ended.
  virtual Transfer read(TensorSet into, std::optional<Event> after) const = 0;

  /// The same, but a tensor that has a recipe is made as that says. A source that does not override
  /// this takes no recipes.
  virtual Transfer read_parts(TensorSet into, const Recipes& recipes,
                              std::optional<Event> after) const;

  /// The memory that a read of `wanted` takes beside its destination, and on the same device.
  virtual uint64_t scratch_bytes(const Layout& /*wanted*/) const { return 0; }

  /// A copy of the `wanted` tensors, or of all, packed in one new allocation.
  TensorSet pull(const Layout& wanted, Location location = {}) const {
    TensorSet copy = TensorSet::allocate(pack_layout(wanted), location);
    read(copy, std::nullopt).finish();
    return copy;
  }
  TensorSet pull(Location location = {}) const { return pull(layout(), location); }
};

/// Tensors in this process's memory, or its devices'.
class LocalSource final : public Source {
 public:
  explicit LocalSource(TensorSet tensors) : tensors_(std::move(tensors)) {}

  const Layout& layout() const override { return tensors_.layout(); }
  std::string describe() const override { return "this process's memory"; }
  Transfer read(TensorSet into, std::optional<Event> after) const override {
    return copier_.copy(tensors_, into, after);
  }
  Transfer read_parts(TensorSet into, const Recipes& recipes,
                      std::optional<Event> after) const override;

 private:
  TensorSet tensors_;
  Copier copier_;
};

}  // namespace towline
