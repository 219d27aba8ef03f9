#pragma once

#include <towline/transport/backend/remote_keys.hpp>

// x

namespace towline::ucx {

/// x
struct UcxKeys {
  /// x
  Nested<KeyWindows> windows;
  /// x
  Trailing<std::string> packed;
};

/// x
struct UcxGrantKeys {
  /// x
  UcxGrantKeys(UcxKeys keys, uint64_t size)
      : windows(std::move(keys.windows.value), size), packed(std::move(keys.packed)) {
    for (const KeyWindow& window : windows.windows()) {
      if (window.key >= packed.size()) throw FormatError("the grant's keys are damaged");
    }
  }

  RemoteKeys windows;
  std::vector<std::string> packed;
};

struct UcxAnswer {
  std::string worker_address;
  /// x
  std::string probe_keys;
};

}  // namespace towline::ucx
