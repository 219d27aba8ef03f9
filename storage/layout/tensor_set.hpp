#pragma once

#include <memory>

#include <towline/storage/layout/layout.hpp>
#include <towline/storage/memory/memory.hpp>

namespace towline {

/// Named tensors as the layers below LibTorch see them: a layout, and the memory that its offsets
/// point into. Copies share both, and keep the memory alive.
class TensorSet {
 public:
  /// Makes a set with no tensors.
  TensorSet();
  /// Throws InvalidArgumentError when the layout reaches past the memory.
  TensorSet(std::shared_ptr<const Layout> layout, Memory memory);

  /// Returns all of `memory` as one unnamed tensor of bytes.
  static TensorSet of_bytes(Memory memory);

  /// Returns zeroed tensors in one new allocation.
  static TensorSet allocate(std::shared_ptr<const Layout> layout, Location location = {});
  static TensorSet allocate(Layout layout, Location location = {});
  /// Returns a set for each packed layout, all in one new allocation.
  static std::vector<TensorSet> allocate_together(
      const std::vector<std::shared_ptr<const Layout>>& layouts, Location location = {});

  const Layout& layout() const { return *layout_; }
  const std::shared_ptr<const Layout>& shared_layout() const { return layout_; }
  const Memory& memory() const { return memory_; }

  /// Returns a tensor's bytes. Throws unless the tensor exists, and lies in one span of host
  /// memory.
  std::span<std::byte> bytes(std::string_view name) const;

  /// Fills each tensor of `into` from the tensor of the same name here. The copy follows the work
  /// on this thread's current streams, and the call waits for it. Throws for a mismatch.
  void copy_to(const TensorSet& into) const;

  /// Returns a copy in one new allocation, laid out by `pack_layout`.
  TensorSet packed(Location location = {}) const;

 private:
  std::shared_ptr<const Layout> layout_;
  Memory memory_;
};

}  // namespace towline
