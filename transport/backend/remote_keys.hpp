#pragma once

#include <functional>
#include <vector>

#include <towline/common/codec.hpp>
#include <towline/storage/memory/registration_cache.hpp>

// A grant's keys tell the initiator where each of its bytes lies at the target. The verbs, ucx and
// shm backends list them in `export_memory`, on a worker, and parse them in `import_keys`, on the
// control thread.

namespace towline {

/// A range of bytes that is contiguous at the target, under one key. Each backend decides what a
/// key means.
struct KeyWindow {
  uint64_t address;
  uint64_t size;
  uint64_t key;
};

/// The windows of one grant, end to end, in the order of the grant's offsets.
using KeyWindows = Trailing<KeyWindow>;

/// Lists the windows of `memory`, with one wherever a span and a registration overlap. Bytes that
/// are not registered get windows whose key is 0.
KeyWindows list_windows(const Memory& memory, const RegisteredMemory& registered,
                        const std::function<uint64_t(const Registration&)>& key_of);

/// A window, together with the offset at which it starts.
struct PlacedWindow {
  uint64_t start = 0;
  KeyWindow window = {};

  bool holds(uint64_t offset) const { return offset - start < window.size; }
  /// Returns the part of the window from `offset`, which it must hold, to its end.
  KeyWindow from(uint64_t offset) const {
    return {window.address + (offset - start), window.size - (offset - start), window.key};
  }
};

/// Translates a grant's offsets into the target's addresses and keys. `SendQueue`, `UcxEndpoint`
/// and `GrantView` look offsets up in it. It is immutable, so any thread may read it.
class RemoteKeys {
 public:
  /// Throws FormatError unless the windows cover `size` bytes.
  RemoteKeys(std::vector<KeyWindow> windows, uint64_t size);

  /// Returns the window that holds `offset`, which must be below the grant's size.
  PlacedWindow around(uint64_t offset) const;
  KeyWindow at(uint64_t offset) const { return around(offset).from(offset); }

  const std::vector<KeyWindow>& windows() const { return windows_; }

 private:
  std::vector<KeyWindow> windows_;
  std::vector<uint64_t> ends_;
};

}  // namespace towline
