#pragma once

#include <towline/storage/layout/packing.hpp>
#include <towline/storage/layout/recipe.hpp>
#include <towline/storage/layout/tensor_set.hpp>
#include <towline/transport/copier.hpp>
#include <towline/transport/transfer.hpp>

namespace towline {

/// A set of named tensors that do not change, and can be read at any time. Any thread may use a
/// source.
class Source {
 public:
  virtual ~Source() = default;

  virtual const Layout& layout() const = 0;

  /// Returns a description for messages, such as "version 3 of 'gpt2' at node0:7700".
  virtual std::string describe() const = 0;

  /// Fills each tensor of `into` from the source's tensor of the same name, once `after` has ended.
  virtual Transfer read(TensorSet into, std::optional<Event> after) const = 0;

  /// Works as `read` does, but builds a tensor that has a recipe as the recipe says. A source that
  /// does not override this function throws if it is given any recipe.
  virtual Transfer read_parts(TensorSet into, const Recipes& recipes,
                              std::optional<Event> after) const;

  /// Returns the memory that a read of `wanted` takes beside its destination, on the same device.
  virtual uint64_t scratch_bytes(const Layout& /*wanted*/) const { return 0; }

  /// Returns a copy of the `wanted` tensors, or of all tensors, packed in one new allocation.
  TensorSet pull(const Layout& wanted, Location location = {}) const {
    TensorSet copy = TensorSet::allocate(pack_layout(wanted), location);
    read(copy, std::nullopt).finish();
    return copy;
  }
  TensorSet pull(Location location = {}) const { return pull(layout(), location); }
};

/// A source whose tensors are in this process's host or device memory.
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
