#pragma once

#include <towline/engine/pool/node/share_table.hpp>
#include <towline/engine/pool/protocol/extent_map.hpp>

namespace towline::pooling {

/// Finds the extents of one version that a node has in host memory, and keeps that memory alive.
/// `ShareComposer` and the change log read other versions through it. It is immutable, so any
/// thread may use it.
class ResidentExtents {
 public:
  /// There are no extents if the node has no such version.
  ResidentExtents(const ShareTable& shares, ContentId content) {
    const std::optional<HeldVersion> version = shares.find(content);
    if (!version) return;
    for (const auto& [arc, copy] : version->copies) {
      if (!copy.memory || copy.memory->on_device() || copy.memory->size() == 0) continue;
      Memory::Locator locator(*copy.memory);
      uint64_t start = 0;
      for (const uint32_t extent : extents_on(*version->record, arc)) {
        const uint64_t size = extent_region(*version->record, extent).size;
        const std::span bytes = locator.at(start);
        const Span span{bytes.data(), size, copy.memory->spans()[locator.index()].owner};
        // Memory that a node has adopted can be in pieces that end within an extent.
        if (bytes.size() >= size) extents_.try_emplace(extent, span);
        start += size;
      }
    }
  }

  /// Returns null if the extent is not in memory here.
  const Span* find(uint64_t extent) const {
    const auto found = extents_.find(extent);
    return found == extents_.end() ? nullptr : &found->second;
  }
  const std::map<uint64_t, Span>& all() const { return extents_; }

 private:
  std::map<uint64_t, Span> extents_;
};

}  // namespace towline::pooling
