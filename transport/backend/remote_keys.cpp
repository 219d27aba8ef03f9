#include <algorithm>

#include <towline/transport/backend/remote_keys.hpp>

namespace towline {

KeyWindows list_windows(const Memory& memory, const RegisteredMemory& registered,
                        const std::function<uint64_t(const Registration&)>& key_of) {
  KeyWindows windows;
  const std::span parts = registered.parts();
  for (const Span& span : memory.spans()) {
    for (uint64_t at = span.region().start; at < span.region().end();) {
      const auto part = std::ranges::upper_bound(
          parts, at, {}, [](const Registration& each) { return each.region.end(); });
      const uint64_t next = part == parts.end() ? UINT64_MAX : part->region.start;
      const bool in_gap = at < next;
      const uint64_t end = std::min(in_gap ? next : part->region.end(), span.region().end());
      windows.push_back({at, end - at, in_gap ? 0 : key_of(*part)});
      at = end;
    }
  }
  return windows;
}

RemoteKeys::RemoteKeys(std::vector<KeyWindow> windows, uint64_t size)
    : windows_(std::move(windows)) {
  uint64_t end = 0;
  for (const KeyWindow& window : windows_) {
    if (end + window.size <= end) throw FormatError("the grant's keys are damaged");
    end += window.size;
    ends_.push_back(end);
  }
  if (end < size) throw FormatError("the grant's keys do not cover its layout");
}

PlacedWindow RemoteKeys::around(uint64_t offset) const {
  const size_t index = std::ranges::upper_bound(ends_, offset) - ends_.begin();
  return {ends_[index] - windows_[index].size, windows_[index]};
}

}  // namespace towline
