#pragma once

#include <functional>
#include <string>
#include <vector>

#include <towline/storage/memory/registration_cache.hpp>

namespace towline {

/// Turns a grant's offsets into the owner's addresses and keys.
class RemoteKeys {
 public:
  /// Bytes that are contiguous at the owner, under one key. What a key means is up to the backend.
  struct Window {
    uint64_t address;
    uint64_t size;
    uint64_t key;
  };

  /// The windows of `memory`, end to end: one for each span and registration that meet. Bytes
  /// that are not registered get windows whose key is 0.
  static std::string serialize(const Memory& memory, const RegisteredMemory& registered,
                               const std::function<uint64_t(const Registration&)>& key_of);

  /// Throws FormatError unless the windows cover `size` bytes.
  RemoteKeys(std::string_view serialized, uint64_t size);

  /// A window, and the offset that it starts at.
  struct Placed {
    uint64_t start = 0;
    Window window = {};

    bool holds(uint64_t offset) const { return offset - start < window.size; }
    /// From `offset`, which it holds, to its end.
    Window from(uint64_t offset) const {
      return {window.address + (offset - start), window.size - (offset - start), window.key};
    }
  };

  /// The window that holds `offset`, which is below that size.
  Placed around(uint64_t offset) const;
  Window at(uint64_t offset) const { return around(offset).from(offset); }

  const std::vector<Window>& windows() const { return windows_; }

 private:
  std::vector<Window> windows_;
  std::vector<uint64_t> ends_;
};

}  // namespace towline
