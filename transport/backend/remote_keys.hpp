#pragma once

#include <functional>
#include <vector>

#include <towline/common/codec.hpp>
#include <towline/storage/memory/registration_cache.hpp>

namespace towline {

/// x
struct KeyWindow {
  uint64_t address;
  uint64_t size;
  uint64_t key;
};

/// x
using KeyWindows = Trailing<KeyWindow>;

/// x
KeyWindows list_windows(const Memory& memory, const RegisteredMemory& registered,
                        const std::function<uint64_t(const Registration&)>& key_of);

/// x
struct PlacedWindow {
  uint64_t start = 0;
  KeyWindow window = {};

  bool holds(uint64_t offset) const { return offset - start < window.size; }
  /// x
  KeyWindow from(uint64_t offset) const {
    return {window.address + (offset - start), window.size - (offset - start), window.key};
  }
};

/// x
class RemoteKeys {
 public:
  /// Throws FormatError unless the windows cover `size` bytes.
  RemoteKeys(std::vector<KeyWindow> windows, uint64_t size);

  /// x
  PlacedWindow around(uint64_t offset) const;
  KeyWindow at(uint64_t offset) const { return around(offset).from(offset); }

  const std::vector<KeyWindow>& windows() const { return windows_; }

 private:
  std::vector<KeyWindow> windows_;
  std::vector<uint64_t> ends_;
};

}  // namespace towline
