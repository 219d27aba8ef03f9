#pragma once

#include <map>

#include <towline/storage/layout/changes/change_block.hpp>
#include <towline/storage/memory/device.hpp>
#include <towline/storage/memory/memory.hpp>

namespace towline {

/// Adds blocks of differences to memory, on the host or with a device's kernel. A node makes a new
/// version with it, and a reload updates a model. Each of their threads has its own adder, which
/// keeps its buffers from one call to the next.
class ChangeAdder {
 public:
  /// Adds `block` to `into`, whose queued work has ended, and waits until that is done. The block's
  /// offsets less `shift` are those of `into`. Throws FormatError for a damaged block, or one that
  /// does not lie on one device, and then changes nothing.
  void add(const ChangeBlock& block, const Memory& into, uint64_t shift = 0);

 private:
  void add_on_device(Device& device, uint8_t width);

  std::vector<Change> changes_;
  std::map<Device*, std::shared_ptr<Stream>> streams_;
  std::shared_ptr<Allocation> pinned_;
};

}  // namespace towline
