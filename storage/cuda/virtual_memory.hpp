#pragma once

#include <towline/common/codec.hpp>
#include <towline/common/descriptor_offer.hpp>
#include <towline/storage/cuda/driver.hpp>
#include <towline/storage/memory/device.hpp>

// These functions handle memory from cuMemCreate, such as PyTorch's expandable segments. A range of
// its addresses is made of mappings, each of one physical allocation, which its owner can replace
// at any time. AdoptedBuffers and Gpu call them, from any thread.

namespace towline::cuda {

/// A `cudaMalloc` buffer, or one mapping of memory from cuMemCreate.
struct Backing {
  Region region;
  /// The ids of the buffer and, for a mapping, of its physical allocation. The driver uses neither
  /// twice, and an address that it does not know has zeros.
  uint64_t buffer_id = 0;
  uint64_t block_id = 0;

  auto operator<=>(const Backing&) const = default;
};

/// Returns what lies at `address` now.
Backing find_backing(const PrimaryContext& context, uint64_t address);

/// Tells another process how to map memory from cuMemCreate.
struct MappingsHandle {
  DescriptorTicket ticket;
  /// The mappings' sizes, in the order of their addresses and of the offer's descriptors.
  Trailing<uint64_t> sizes;
};

/// Offers the physical allocations behind `mappings`, each for as long as it is still mapped there.
/// Throws if they were not created to be exported as descriptors.
std::unique_ptr<DescriptorOffer> offer_mappings(const PrimaryContext& context,
                                                const std::vector<Backing>& mappings);

/// Maps another process's allocations end to end. Throws unless they have `size` bytes in all.
std::shared_ptr<Allocation> open_mappings(Device& device, const PrimaryContext& context,
                                          const MappingsHandle& handle, uint64_t size);

}  // namespace towline::cuda
