#pragma once

#include <map>

#include <towline/storage/memory/device.hpp>
#include <towline/storage/memory/memory.hpp>

namespace towline {

/// Lists the elements in which two arrays differ, on the host or with a device's kernel. A
/// publisher compares its tensors with their last published values, and a node compares two
/// versions. Each of their threads has its own finder, which keeps its buffers from one call to the
/// next.
class ChangeFinder {
 public:
  /// Compares two spans of the same size, on the host or on one device, whose queued work has
  /// ended. Returns the differences, with offsets from the spans' starts, or nothing if there are
  /// more than `most`, or a sample shows far more. The result lasts until the next call.
  ///
  /// `update` also makes `before` equal to `now`, whatever it returns. `compare` is for the host.
  std::optional<std::span<Change>> update(const Span& now, const Span& before, uint8_t width,
                                          uint64_t most);
  std::optional<std::span<Change>> compare(std::span<const std::byte> now,
                                           std::span<const std::byte> before, uint8_t width,
                                           uint64_t most);

 private:
  std::optional<std::span<Change>> update_on_device(const Span& now, const Span& before,
                                                    uint8_t width, uint64_t most);
  /// Makes `buffer` pinned memory of at least `size` bytes.
  static std::byte* pinned(std::shared_ptr<Allocation>& buffer, uint64_t size, Device& device);

  std::vector<Change> found_;
  std::map<Device*, std::shared_ptr<Stream>> streams_;
  std::shared_ptr<Allocation> pinned_tiles_;
  std::shared_ptr<Allocation> pinned_found_;
};

}  // namespace towline
