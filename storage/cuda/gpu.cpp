#include <fcntl.h>

#include <algorithm>

#include <towline/common/codec.hpp>
#include <towline/common/units.hpp>
#include <towline/storage/cuda/gpu.hpp>
#include <towline/storage/cuda/gpu_stream.hpp>

namespace towline::cuda {

namespace {

using BufferHandle = std::array<char, CU_IPC_HANDLE_SIZE>;
using AnyHandle = std::variant<BufferHandle, MappingsHandle>;

}  // namespace

Gpu::Gpu(int ordinal)
    : context_(ordinal),
      buffers_(*this, context_),
      launcher_(*this, context_),
      must_flush_(context_.attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING) <
                      CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER &&
                  (context_.attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS) &
                   CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST) != 0) {}

std::string Gpu::bus_id() const {
  std::array<char, 32> id{};
  context_.call("ask for its address", &Driver::device_get_pci_bus_id, id.data(),
                static_cast<int>(id.size()), context_.device());
  return id.data();
}

std::shared_ptr<Allocation> Gpu::allocate(uint64_t size) {
  CUdeviceptr address = 0;
  const auto ask = [&] {
    // The size is rounded up to whole pages, since a dma-buf takes nothing less.
    context_.call(text("allocate ", format_bytes(size)), &Driver::mem_alloc, &address,
                  std::max(size, align_up(size, page_size())));
  };
  if (!attempt(ask).ok()) {
    if (const Framework* library = framework) library->empty_cache();
    buffers_.sweep();
    ask();
  }
  auto made = std::make_shared<Allocation>(*this, Region{address, size},
                                           context_.release_guard(&Driver::mem_free, address));
  const std::shared_ptr<Stream> stream = make_stream();
  clear(made->region(), *stream);
  stream->mark()->wait();
  return made;
}

std::shared_ptr<Allocation> Gpu::allocate_scratch(uint64_t size) {
  const Framework* library = framework;
  if (library == nullptr) return Allocation::create(size, Location::on(this));
  const std::shared_ptr<void> scratch = library->allocate(ordinal(), size);
  const Region region{reinterpret_cast<uintptr_t>(scratch.get()), size};
  clear(region, *current_stream());
  return std::make_shared<Allocation>(*this, region, scratch);
}

void Gpu::clear(Region region, Stream& stream) const {
  context_.call("clear memory", &Driver::memset_async, region.start, uint8_t{0}, region.size,
                static_cast<CUstream>(stream.handle()));
}

std::shared_ptr<void> Gpu::pin_read_only(Region region) {
  if (context_.attribute(CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED) == 0) {
    throw ResourceError(name(), " cannot pin a read-only mapping");
  }
  return pin_with(region, CU_MEMHOSTREGISTER_READ_ONLY);
}

std::shared_ptr<void> Gpu::pin_with(Region region, unsigned flags) {
  context_.call(text("pin ", format_bytes(region.size)), &Driver::mem_host_register,
                region.pointer(), region.size,
                flags | CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP);
  auto pinned = context_.release_guard(&Driver::mem_host_unregister, region.pointer());
  if (!reaches(region)) throw ResourceError(name(), " sees pinned memory at other addresses");
  return pinned;
}

bool Gpu::reaches(Region region) {
  return std::ranges::all_of(std::array{region.start, region.end() - 1}, [&](uint64_t address) {
    const auto [type, seen_at] = context_.pointer_attributes(
        address, std::array{CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_POINTER});
    return type == CU_MEMORYTYPE_HOST && seen_at == address;
  });
}

std::shared_ptr<Stream> Gpu::make_stream() {
  // The driver clamps this priority to the highest that there is.
  constexpr int kHighestPriority = -100;
  CUstream made = nullptr;
  context_.call("make a stream", &Driver::stream_create, &made, unsigned{CU_STREAM_NON_BLOCKING},
                kHighestPriority);
  return std::make_shared<GpuStream>(*this, made,
                                     context_.release_guard(&Driver::stream_destroy, made));
}

std::shared_ptr<Stream> Gpu::current_stream() {
  const Framework* library = framework;
  return std::make_shared<GpuStream>(
      *this,
      library != nullptr ? static_cast<CUstream>(library->current_stream(ordinal())) : nullptr);
}

std::string Gpu::share(const Allocation& allocation) {
  const uint64_t start = allocation.region().start;
  const Backing backing = find_backing(context_, start);
  if (backing.block_id != 0) return encode(AnyHandle(buffers_.share(allocation.region())));
  // A handle to a part of a buffer, such as scratch memory, would expose all of the buffer.
  if (backing.region.start != start ||
      backing.region.size > align_up(allocation.size(), page_size())) {
    throw ResourceError("only a whole buffer of ", name(), " can be shared");
  }
  CUipcMemHandle handle{};
  context_.call("share memory", &Driver::ipc_get_mem_handle, &handle, start);
  return encode(AnyHandle(std::bit_cast<BufferHandle>(handle)));
}

std::shared_ptr<Allocation> Gpu::open(std::string_view handle, uint64_t size) {
  const auto decoded = decode<AnyHandle>(handle);
  if (const auto* mappings = std::get_if<MappingsHandle>(&decoded)) {
    return open_mappings(*this, context_, *mappings, size);
  }
  CUdeviceptr address = 0;
  context_.call("map a peer's memory", &Driver::ipc_open_mem_handle, &address,
                std::bit_cast<CUipcMemHandle>(std::get<BufferHandle>(decoded)),
                unsigned{CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS});
  auto opened = context_.release_guard(&Driver::ipc_close_mem_handle, address);
  // The size is the peer's word, and a copy past the buffer's end would reach this process's own.
  const auto [start, length] = context_.pointer_attributes(
      address, std::array{CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CU_POINTER_ATTRIBUTE_RANGE_SIZE});
  if (size > start + length - address) throw FormatError("the buffer is smaller than was said");
  return std::make_shared<Allocation>(*this, Region{address, size}, std::move(opened));
}

Descriptor Gpu::offer_to_nic(Region region) {
  buffers_.watch(region.start);
  const PrimaryContext::Scope scope(context_);
  // Without SYNC_MEMOPS, a cudaMemcpy can return before its bytes are where a NIC would read them.
  // Memory from cuMemCreate refuses the attribute but can still be registered, so a failure is
  // ignored.
  const unsigned always = 1;
  Driver::get().pointer_set_attribute(&always, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, region.start);
  int file = -1;
  if (context_.attribute(CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) == 0 ||
      Driver::get().mem_get_handle_for_address_range(&file, region.start, region.size,
                                                     CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD,
                                                     0) != CUDA_SUCCESS) {
    return {};
  }
  ::fcntl(file, F_SETFD, FD_CLOEXEC);
  return Descriptor(file);
}

void Gpu::flush_nic_writes() {
  if (!must_flush_) return;
  context_.call("flush a NIC's writes", &Driver::flush_rdma_writes,
                CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX,
                CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER);
}

}  // namespace towline::cuda
