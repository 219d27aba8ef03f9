#pragma once

#include <memory>

#include <towline/storage/layout/layout.hpp>
#include <towline/storage/memory/memory.hpp>

namespace towline {

/// Named tensors as the layers below LibTorch see them: a layout, and the memory that its offsets
/// point into. Copies share both, and keep the memory alive.
class TensorSet {
 public:
  /// No tensors.
  TensorSet();
  /// Throws InvalidArgumentError when the layout reaches past the memory.
  TensorSet(std::shared_ptr<const Layout> layout, Memory memory);

  /// All of `memory`, as one unnamed tensor of bytes.
  static TensorSet of_bytes(Memory memory);

  /// Zeroed tensors in one new allocation.
  static TensorSet allocate(std::shared_ptr<const Layout> layout, Location location = {});
  static TensorSet allocate(Layout layout, Location location = {});
  /// A set for each packed layout, all in one new allocation.
  static std::vector<TensorSet> allocate_together(
      const std::vector<std::shared_ptr<const Layout>>& layouts, Location location = {});

  const Layout& layout() const { return *layout_; }
  const std::shared_ptr<const Layout>& shared_layout() const { return layout_; }
  const Memory& memory() const { return memory_; }

  /// A tensor's region. Throws unless it exists, and lies in one span of the host.
  std::span<std::byte> bytes(std::string_view name) const;

  /// Fills each tensor of `into` from its namesake here, after the work on this thread's current
  /// streams, and waits for that. Throws for a mismatch.
  void copy_to(const TensorSet& into) const;

  /// A copy in one new allocation, laid out by `pack_layout`.
  TensorSet packed(Location location = {}) const;

 private:
  std::shared_ptr<const Layout> layout_;
  Memory memory_;
};

}  // namespace towline
