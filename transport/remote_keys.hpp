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

  /// The windows of `memory`, end to end: one for each span and registration that meet.
  static std::string serialize(const Memory& memory, const RegisteredMemory& registered,
                               const std::function<uint64_t(const Registration&)>& key_of);

  /// Throws FormatError unless the windows cover `size` bytes.
  RemoteKeys(std::string_view serialized, uint64_t size);

  /// From `offset`, which is below that size, to the end of its window.
  Window at(uint64_t offset) const;

  const std::vector<Window>& windows() const { return windows_; }

 private:
  std::vector<Window> windows_;
  std::vector<uint64_t> ends_;
};

}  // namespace towline
