#pragma once

#include <string>
#include <vector>

#include <towline/storage/memory/registration_cache.hpp>

namespace towline::verbs {

/// Turns a grant's offsets into the owner's addresses and keys.
class RemoteKeys {
 public:
  /// Bytes that are contiguous at the owner, under one key.
  struct Window {
    uint64_t address;
    uint64_t size;
    uint64_t key;
  };

  static std::string serialize(const Memory& memory, const RegisteredMemory& registered);

  /// Throws FormatError unless the windows cover `size` bytes.
  RemoteKeys(std::string_view serialized, uint64_t size);

  /// From `offset`, which is below that size, to the end of its window.
  Window at(uint64_t offset) const;

 private:
  std::vector<Window> windows_;
  std::vector<uint64_t> ends_;
};

}  // namespace towline::verbs
