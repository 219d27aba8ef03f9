#pragma once

#include <memory>
#include <string>

#include <towline/storage/memory/region.hpp>

// This is the memory that simulated devices reach. A device's own memory lies at addresses that
// fault when the host touches them, and is mapped a second time for the devices' threads.
// HostDevice and the stand-in driver call these functions, on any thread.

namespace towline::test::address_space {

struct Block {
  Region region;
  /// The block is unmapped when this is dropped.
  std::shared_ptr<void> keeper;
};

/// Allocates a zeroed block. If `hidden` is false the host can touch it, as a NIC must in the
/// guest.
Block allocate(uint64_t size, bool hidden);
/// Pins host memory. As with CUDA, pages that cannot be written can be pinned only for reading.
std::shared_ptr<void> pin(Region region, bool is_read_only = false);

/// Lists one mapping of memory from cuMemCreate, which devices find at `bytes`.
std::shared_ptr<void> list_mapping(Region region, std::byte* bytes);

/// Returns a handle for another process. As with CUDA, only the start of a block can be shared.
std::string share(uint64_t address);
Block open(std::string_view handle);

struct Found {
  /// The block is empty for an address that no device reaches.
  Region block = {};
  /// No id is used twice. Pinned memory has the id 0.
  uint64_t id = 0;
  /// A device's thread finds the address here. The block stays mapped while this pointer lives.
  std::shared_ptr<std::byte> bytes = {};
  bool is_mapping = false;
};

Found find(uint64_t address);

}  // namespace towline::test::address_space
