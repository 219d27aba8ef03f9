// These are the stand-in driver's calls for memory from cuMemCreate. A physical allocation is a
// memory file, and each reserved range has a second range at which devices find its mappings.

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <map>

#include "simulated/address_space.hpp"
#include "simulated/driver.hpp"

using namespace towline;
using namespace towline::test;

namespace {

constexpr uint64_t kGranularity = 2 * kMiB;

struct Physical {
  Descriptor file;
  uint64_t size;
  bool is_exportable;
};

using Handle = std::shared_ptr<Physical>;

struct Mapping {
  Handle physical;
  std::byte* for_devices;
  /// The mapping is listed once a device has been given access.
  std::shared_ptr<void> listed = {};
};

struct Ranges {
  static Ranges& get() {
    static auto* const kRanges = new Ranges;
    return *kRanges;
  }

  std::mutex mutex;
  /// The size of each reserved range, by its start, from the highest down.
  std::map<uint64_t, uint64_t, std::greater<>> reserved;
  std::map<uint64_t, Mapping> mapped;
};

CUmemGenericAllocationHandle to_handle(Handle physical) {
  ++towline_driver_controls()->live;
  return reinterpret_cast<uintptr_t>(new Handle(std::move(physical)));
}

Handle* from_handle(CUmemGenericAllocationHandle handle) {
  return static_cast<Handle*>(Region{handle}.pointer());
}

void require(bool holds) {
  if (!holds) throw InvalidArgumentError("the call breaks a rule of cuda.h");
}

void map_new(CUdeviceptr address, bool is_exportable) {
  Descriptor file(::memfd_create("device", MFD_CLOEXEC));
  require(::ftruncate(file.get(), kGranularity) == 0);
  const auto handle =
      to_handle(std::make_shared<Physical>(std::move(file), kGranularity, is_exportable));
  const CUmemAccessDesc access{{CU_MEM_LOCATION_TYPE_DEVICE, 0},
                               CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  require(cuMemMap(address, kGranularity, 0, handle, 0) == CUDA_SUCCESS &&
          cuMemSetAccess(address, kGranularity, &access, 1) == CUDA_SUCCESS);
  cuMemRelease(handle);
}

}  // namespace

std::shared_ptr<void> towline::test::create_mappings(uint64_t count, bool is_exportable) {
  const uint64_t size = count * kGranularity;
  CUdeviceptr start = 0;
  // As with an expandable segment, more is reserved than is mapped.
  require(cuMemAddressReserve(&start, 4 * size, 0, 0, 0) == CUDA_SUCCESS);
  for (uint64_t at = 0; at < size; at += kGranularity) map_new(start + at, is_exportable);
  return {Region{start}.pointer(), [start, size](void* /*same*/) {
            for (uint64_t at = 0; at < size; at += kGranularity)
              cuMemUnmap(start + at, kGranularity);
            cuMemAddressFree(start, 4 * size);
          }};
}

void towline::test::replace_mapping(uint64_t address) {
  require(cuMemUnmap(address, kGranularity) == CUDA_SUCCESS);
  map_new(address, true);
}

// NOLINTBEGIN(readability-identifier-naming)
CUresult cuMemAddressReserve(CUdeviceptr* address, size_t size, size_t, CUdeviceptr,
                             unsigned long long) {
  return checked([&] {
    void* base = ::mmap(nullptr, 2 * size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(size % kGranularity == 0 && base != MAP_FAILED);
    const std::scoped_lock lock(Ranges::get().mutex);
    Ranges::get().reserved[*address = reinterpret_cast<uintptr_t>(base)] = size;
    ++towline_driver_controls()->live;
  });
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
  Ranges& ranges = Ranges::get();
  const std::scoped_lock lock(ranges.mutex);
  const auto next = ranges.mapped.lower_bound(address);
  if (next != ranges.mapped.end() && next->first < address + size) std::abort();
  if (ranges.reserved.extract(address).mapped() != size) std::abort();
  ::munmap(Region{address}.pointer(), 2 * size);
  --towline_driver_controls()->live;
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long) {
  return checked([&] {
    Ranges& ranges = Ranges::get();
    const Handle& physical = *from_handle(handle);
    const std::scoped_lock lock(ranges.mutex);
    const auto range = ranges.reserved.lower_bound(address);
    require(offset == 0 && size == physical->size && range != ranges.reserved.end() &&
            Region{range->first, range->second}.contains({address, size}) &&
            !ranges.mapped.contains(address));
    void* inner = ::mmap(Region{address + range->second}.pointer(), size, PROT_READ | PROT_WRITE,
                         MAP_SHARED | MAP_FIXED, physical->file.get(), 0);
    require(inner != MAP_FAILED);
    ranges.mapped.emplace(address, Mapping{physical, static_cast<std::byte*>(inner)});
  });
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc*, size_t) {
  return checked([&] {
    const std::scoped_lock lock(Ranges::get().mutex);
    for (uint64_t next = address; next < address + size;) {
      Mapping& mapping = Ranges::get().mapped.at(next);
      const Region region{next, mapping.physical->size};
      mapping.listed = address_space::list_mapping(region, mapping.for_devices);
      next = region.end();
    }
  });
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
  const std::scoped_lock lock(Ranges::get().mutex);
  const auto found = Ranges::get().mapped.extract(address);
  if (!found || found.mapped().physical->size != size) std::abort();
  return CUDA_SUCCESS;
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle* handle, void* address) {
  return checked([&] {
    const std::scoped_lock lock(Ranges::get().mutex);
    *handle = to_handle(Ranges::get().mapped.at(reinterpret_cast<uintptr_t>(address)).physical);
  });
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  delete from_handle(handle);
  --towline_driver_controls()->live;
  return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void* file, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long) {
  return checked([&] {
    const Physical& physical = **from_handle(handle);
    require(physical.is_exportable && type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    *static_cast<int*>(file) = ::fcntl(physical.file.get(), F_DUPFD, 0);
  });
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* file,
                                        CUmemAllocationHandleType type) {
  return checked([&] {
    Descriptor own(
        ::fcntl(static_cast<int>(reinterpret_cast<uintptr_t>(file)), F_DUPFD_CLOEXEC, 0));
    struct stat status{};
    require(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && ::fstat(own.get(), &status) == 0);
    ++towline_driver_controls()->imports;
    *handle = to_handle(std::make_shared<Physical>(std::move(own), status.st_size, false));
  });
}
// NOLINTEND(readability-identifier-naming)
