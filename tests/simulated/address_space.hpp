#pragma once

#include <memory>
#include <string>

#include <towline/storage/memory/region.hpp>

// The memory that simulated devices reach. Their own lies at addresses that fault when the host
// touches them, and is mapped a second time for the devices' threads. Any thread may call these.

namespace towline::test::address_space {

struct Block {
  Region region;
  /// Unmaps it.
  std::shared_ptr<void> keeper;
};

/// Zeroed. With `hidden` false the host can touch it, as a NIC must in the guest.
Block allocate(uint64_t size, bool hidden);
std::shared_ptr<void> pin(Region region);

/// As with CUDA, only the start of a block can be shared, and only with another process.
std::string share(uint64_t address);
Block open(std::string_view handle);

struct Found {
  /// Empty for an address that no device reaches.
  Region block = {};
  /// Never used twice. 0 for pinned memory.
  uint64_t id = 0;
  /// Where a device's thread finds the address. It stays mapped while this lives.
  std::shared_ptr<std::byte> bytes = {};
};

Found find(uint64_t address);

}  // namespace towline::test::address_space
