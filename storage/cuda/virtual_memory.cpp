#include <fcntl.h>

#include <numeric>

#include <towline/storage/cuda/virtual_memory.hpp>

namespace towline::cuda {
namespace {

Descriptor export_mapping(const PrimaryContext& context, const Backing& mapping) {
  CUmemGenericAllocationHandle physical = 0;
  context.call("share memory", &Driver::mem_retain_handle, &physical, mapping.region.pointer());
  const auto retained = context.release_guard(&Driver::mem_release, physical);
  // This check follows the retaining, so that memory which was mapped there since is never given.
  if (find_backing(context, mapping.region.start) != mapping) {
    throw ResourceError("the memory has been unmapped");
  }
  int file = -1;
  context.call("export memory from cuMemCreate", &Driver::mem_export, &file, physical,
               CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0ULL);
  ::fcntl(file, F_SETFD, FD_CLOEXEC);
  return Descriptor(file);
}

}  // namespace

Backing find_backing(const PrimaryContext& context, uint64_t address) {
  const auto [buffer_id, start, size, is_plain] = context.pointer_attributes(
      address,
      std::array{CU_POINTER_ATTRIBUTE_BUFFER_ID, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                 CU_POINTER_ATTRIBUTE_RANGE_SIZE, CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE});
  if (is_plain != 0) return {{start, size}, buffer_id};
  // Here the range is all that was reserved, so the mapping has attributes of its own.
  const auto [type, block_id, mapped_at, mapped] = context.pointer_attributes(
      address,
      std::array{CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID,
                 CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR, CU_POINTER_ATTRIBUTE_MAPPING_SIZE});
  if (type != CU_MEMORYTYPE_DEVICE || block_id == 0) return {};
  return {{mapped_at, mapped}, buffer_id, block_id};
}

std::unique_ptr<DescriptorOffer> offer_mappings(const PrimaryContext& context,
                                                const std::vector<Backing>& mappings) {
  export_mapping(context, mappings.front());
  return std::make_unique<DescriptorOffer>(mappings.size(), [&context, mappings](uint64_t index) {
    return export_mapping(context, mappings[index]);
  });
}

std::shared_ptr<Allocation> open_mappings(Device& device, const PrimaryContext& context,
                                          const MappingsHandle& handle, uint64_t size) {
  if (std::accumulate(handle.sizes.begin(), handle.sizes.end(), uint64_t{0}) != size) {
    throw FormatError("the buffer's mappings do not add up to its size");
  }
  CUdeviceptr start = 0;
  context.call("reserve addresses", &Driver::mem_address_reserve, &start, size, size_t{0},
               CUdeviceptr{0}, 0ULL);
  // A pair drops its second first, so the addresses are unmapped before they are freed.
  const auto kept =
      std::make_shared<std::pair<std::shared_ptr<void>, std::vector<std::shared_ptr<void>>>>();
  kept->first = context.release_guard(&Driver::mem_address_free, start, size);
  kept->second.reserve(handle.sizes.size());
  CUdeviceptr next = start;
  for (const uint64_t bytes : handle.sizes) {
    const Descriptor file = fetch_descriptor(handle.ticket, kept->second.size());
    CUmemGenericAllocationHandle physical = 0;
    context.call("map a peer's memory", &Driver::mem_import, &physical,
                 Region{static_cast<uint64_t>(file.get())}.pointer(),
                 CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    const auto imported = context.release_guard(&Driver::mem_release, physical);
    context.call("map a peer's memory", &Driver::mem_map, next, bytes, size_t{0}, physical, 0ULL);
    kept->second.push_back(context.release_guard(&Driver::mem_unmap, next, bytes));
    next += bytes;
  }
  const CUmemAccessDesc access{{CU_MEM_LOCATION_TYPE_DEVICE, context.device()},
                               CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  context.call("map a peer's memory", &Driver::mem_set_access, start, size, &access, size_t{1});
  return std::make_shared<Allocation>(device, Region{start, size}, kept);
}

}  // namespace towline::cuda
