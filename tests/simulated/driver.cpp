// This is a libcuda whose GPUs are HostDevices, so that the CUDA layer runs where there is no GPU.
// It enforces the rules in cuda.h that Towline depends on. That shows that Towline keeps those
// rules, but not that we read them correctly. The kernels run as the host build of their own
// arithmetic.

#include "simulated/driver.hpp"

#include <algorithm>
#include <cstring>
#include <map>

#include <towline/common/codec.hpp>
#include <towline/storage/cuda/scatter.hpp>
#include <towline/storage/cuda/sum.hpp>

#include "simulated/address_space.hpp"
#include "simulated/graph.hpp"
#include "simulated/host_device.hpp"

using namespace towline;
using namespace towline::test;

// NOLINTBEGIN(readability-identifier-naming)
struct CUctx_st {
  int ordinal;
};

struct CUstream_st {
  std::shared_ptr<HostStream> queue;
};

struct CUevent_st {
  int ordinal;
  std::shared_ptr<const Mark> mark = {};
};

struct CUfunc_st {};

struct CUmod_st {
  std::string_view image;
};

namespace {

constexpr int kGpus = 4;
thread_local std::array<CUcontext, 8> contexts;
thread_local size_t depth = 0;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

DriverControls& controls() { return *towline_driver_controls(); }
int current() { return depth == 0 ? -1 : contexts.at(depth - 1)->ordinal; }
HostDevice& gpu() { return HostDevice::get(current()); }
HostStream& queue_of(CUstream stream) { return stream ? *stream->queue : gpu().default_stream(); }

/// Keeps what has been allocated, pinned or opened, by address.
class Held {
 public:
  static void add(uint64_t address, std::shared_ptr<const void> keeper) {
    const std::scoped_lock lock(get().mutex_);
    get().keepers_[address] = std::move(keeper);
    ++controls().live;
  }

  static void drop(uint64_t address) {
    const std::scoped_lock lock(get().mutex_);
    if (get().keepers_.erase(address) == 0) std::abort();
    --controls().live;
  }

 private:
  static Held& get() {
    static auto* const kHeld = new Held;
    return *kHeld;
  }

  std::mutex mutex_;
  std::map<uint64_t, std::shared_ptr<const void>> keepers_;
};

CUresult hold(const std::shared_ptr<Allocation>& made, CUdeviceptr* address) {
  Held::add(*address = made->region().start, made);
  return CUDA_SUCCESS;
}

/// Runs a call that needs a context, and that another thread's graph capture would forbid.
template <class Body>
CUresult in_context(Body body, CUresult failure = CUDA_ERROR_INVALID_VALUE) {
  if (depth == 0) return CUDA_ERROR_INVALID_CONTEXT;
  if (capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  CUresult result = CUDA_SUCCESS;
  const Status status = attempt([&] {
    if constexpr (std::is_void_v<decltype(body())>) {
      body();
    } else {
      result = body();
    }
  });
  return status.ok() ? result : failure;
}

void run_kernel(uint64_t address, uint64_t rows, uint64_t tiles, unsigned blocks,
                unsigned threads) {
  std::vector<cuda::TiledRun> table(rows);
  const uint64_t bytes = rows * sizeof(cuda::TiledRun);
  std::memcpy(table.data(), HostDevice::resolve({address, bytes}).get(), bytes);
  for (auto& [run, first_tile] : table) {
    for (const auto& [start, stride] :
         {std::pair(&run.source, run.source_stride), {&run.destination, run.destination_stride}}) {
      *start = reinterpret_cast<uintptr_t>(
          HostDevice::resolve({*start, (run.count - 1) * stride + run.size}).get());
    }
  }
  for (unsigned block = 0; block < blocks; ++block) {
    for (uint64_t tile = block; tile < tiles; tile += blocks) {
      for (unsigned thread = 0; thread < threads; ++thread) {
        cuda::copy_tile(table.data(), rows, tile, thread, threads);
      }
    }
  }
}

CUfunc_st sum_kernel;
CUfunc_st reduce_kernel;
CUfunc_st compare_kernel;
CUfunc_st add_kernel;
std::set<unsigned> architectures;

void run_sum_kernel(uint64_t address, uint64_t size, uint64_t results, unsigned blocks,
                    unsigned threads) {
  const auto bytes = HostDevice::resolve({address, size});
  const auto sums = HostDevice::resolve({results, blocks * sizeof(uint64_t)});
  for (unsigned block = 0; block < blocks; ++block) {
    uint64_t sum = 0;
    for (unsigned thread = 0; thread < threads; ++thread) {
      sum += cuda::sum_share(reinterpret_cast<const unsigned char*>(bytes.get()), size,
                             block * threads + thread, blocks * threads);
    }
    reinterpret_cast<uint64_t*>(sums.get())[block] = sum;
  }
}

}  // namespace

DriverControls* towline_driver_controls() {
  static DriverControls shared{
      // Code runs on its own architecture, and on later ones with the same major number.
      .runs_on =
          [](unsigned capability) {
            return std::ranges::any_of(architectures, [&](unsigned built) {
              return built / 10 == capability / 10 && built <= capability;
            });
          },
      .current = current,
      .launch =
          [](void* stream, std::function<void()> kernel) {
            queue_of(static_cast<CUstream>(stream)).launch(std::move(kernel));
          },
      .resolve =
          [](const void* address, uint64_t size) {
            return HostDevice::resolve({reinterpret_cast<uintptr_t>(address), size}).get();
          },
      .capture = [](void* stream) -> std::function<std::function<void()>()> {
        HostStream* queue = stream != nullptr ? static_cast<CUstream>(stream)->queue.get()
                                              : &HostDevice::get().default_stream();
        return [queue, graph = Graph::capture(*queue)]() -> std::function<void()> {
          graph->end();
          return [queue, graph] { graph->replay(*queue); };
        };
      },
      .create_mappings = create_mappings,
      .replace_mapping = replace_mapping};
  return &shared;
}

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }

CUresult cuGetErrorString(CUresult result, const char** words) {
  *words = result == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : nullptr;
  return *words != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGetCount(int* count) { return *count = kGpus, CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return *device = ordinal, CUDA_SUCCESS; }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  *value = which == CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS ||
           (which == CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED &&
            controls().can_pin_read_only);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char* id, int room, CUdevice device) {
  std::snprintf(id, room, "0000:%02X:00.0", device);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  static std::array<CUctx_st, kGpus> primary{{{0}, {1}, {2}, {3}}};
  return *context = &primary.at(device), CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  return contexts.at(depth++) = context, CUDA_SUCCESS;
}
CUresult cuCtxPopCurrent(CUcontext* context) {
  return *context = contexts.at(--depth), CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return std::swap(*mode, capture_mode), CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  if (controls().full) return CUDA_ERROR_OUT_OF_MEMORY;
  return in_context(
      [&] {
        hold(gpu().allocate(size), address);
        std::memset(HostDevice::resolve({*address, size}).get(), 0xdb, size);
      },
      CUDA_ERROR_OUT_OF_MEMORY);
}

CUresult cuMemFree(CUdeviceptr address) {
  return in_context([&] { Held::drop(address); });
}
CUresult cuIpcCloseMemHandle(CUdeviceptr address) { return cuMemFree(address); }
CUresult cuMemHostUnregister(void* data) { return cuMemFree(reinterpret_cast<uintptr_t>(data)); }

CUresult cuMemHostRegister(void* data, size_t size, unsigned flags) {
  const bool is_read_only = (flags & CU_MEMHOSTREGISTER_READ_ONLY) != 0;
  if (is_read_only && !controls().can_pin_read_only) return CUDA_ERROR_NOT_SUPPORTED;
  const Region region{reinterpret_cast<uintptr_t>(data), size};
  return in_context([&] {
    Held::add(region.start, is_read_only ? gpu().pin_read_only(region) : gpu().pin(region));
  });
}

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t size, CUstream stream) {
  return in_context([&] {
    queue_of(stream).launch(
        [=] { std::memset(HostDevice::resolve({address, size}).get(), value, size); });
  });
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  ++controls().memcpys;
  return in_context([&] { queue_of(stream).copy(std::array{Run{from, to, size}}); });
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* which, void** values,
                                CUdeviceptr address) {
  if (controls().failing_lookups > 0) return --controls().failing_lookups, CUDA_ERROR_OUT_OF_MEMORY;
  const address_space::Found found = address_space::find(address);
  const bool known = found.block.size != 0;
  const auto set = [&](unsigned index, auto value) {
    std::memcpy(values[index], &value, sizeof value);
  };
  for (unsigned index = 0; index < count; ++index) {
    switch (which[index]) {
      case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
        set(index, !known          ? CUmemorytype{}
                   : found.id == 0 ? CU_MEMORYTYPE_HOST
                                   : CU_MEMORYTYPE_DEVICE);
        break;
      case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
        set(index, known ? address : 0);
        break;
      case CU_POINTER_ATTRIBUTE_BUFFER_ID:
      case CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID:
        set(index, found.id);
        break;
      case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
        set(index, found.is_mapping ? 0 : found.block.start);
        break;
      case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
        // The range of a mapping is all that was reserved, which says nothing of what is mapped.
        set(index, found.is_mapping ? UINT64_MAX : found.block.size);
        break;
      case CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR:
        set(index, found.block.start);
        break;
      case CU_POINTER_ATTRIBUTE_MAPPING_SIZE:
        set(index, found.block.size);
        break;
      case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
        set(index, found.id != 0 && !found.is_mapping);
        break;
      default:
        return CUDA_ERROR_INVALID_VALUE;
    }
  }
  return CUDA_SUCCESS;
}

CUresult cuPointerSetAttribute(const void*, CUpointer_attribute, CUdeviceptr) {
  return CUDA_SUCCESS;
}

CUresult cuMemGetHandleForAddressRange(void*, CUdeviceptr, size_t, CUmemRangeHandleType,
                                       unsigned long long) {
  return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuFlushGPUDirectRDMAWrites(CUflushGPUDirectRDMAWritesTarget,
                                    CUflushGPUDirectRDMAWritesScope) {
  return in_context([] {});
}

CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr address) {
  return in_context([&] { address_space::share(address).copy(handle->reserved, sizeof *handle); });
}

CUresult cuIpcOpenMemHandle(CUdeviceptr* address, CUipcMemHandle handle, unsigned) {
  return in_context([&] { return hold(gpu().open({handle.reserved, sizeof handle}, 0), address); });
}

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int) {
  if (flags != CU_STREAM_NON_BLOCKING) return CUDA_ERROR_NOT_SUPPORTED;
  ++controls().live;
  return in_context([&] { *stream = new CUstream_st{std::make_shared<HostStream>(gpu())}; });
}

CUresult cuStreamDestroy(CUstream stream) {
  --controls().live;
  return in_context([&] { delete stream; });
}

CUresult cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id,
                                   CUgraph*, const CUgraphNode**, size_t*) {
  return in_context([&] {
    const std::optional<uint64_t> capture = queue_of(stream).capture();
    *status = capture ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
    *id = capture.value_or(0);
  });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return in_context([&] { queue_of(stream).drain(); });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  return in_context([&] {
    if (event->mark) queue_of(stream).wait(*event->mark);
  });
}

CUresult cuEventCreate(CUevent* event, unsigned) {
  ++controls().live;
  return in_context([&] { *event = new CUevent_st{current()}; });
}

CUresult cuEventDestroy(CUevent event) {
  --controls().live;
  return in_context([&] { delete event; });
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  return in_context([&] {
    if (queue_of(stream).device().ordinal() != event->ordinal) return CUDA_ERROR_INVALID_HANDLE;
    event->mark = queue_of(stream).mark();
    return CUDA_SUCCESS;
  });
}

CUresult cuEventQuery(CUevent event) {
  return in_context(
      [&] { return !event->mark || event->mark->reached() ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY; },
      CUDA_ERROR_ILLEGAL_ADDRESS);
}

CUresult cuEventSynchronize(CUevent event) {
  return in_context(
      [&] {
        if (event->mark) event->mark->wait();
      },
      CUDA_ERROR_ILLEGAL_ADDRESS);
}

// A fat binary is a header, and entries that each have a header and then PTX or machine code.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  const auto field = []<class Number>(const char* at, Number /*kind*/) {
    return Decoder({at, sizeof(Number)}).get<Number>();
  };
  const auto* start = static_cast<const char*>(image);
  if (field(start, uint32_t{}) != 0xba55ed50) return CUDA_ERROR_INVALID_IMAGE;
  static CUmod_st loaded{{start + field(start + 6, uint16_t{}), field(start + 8, uint64_t{})}};
  for (const char* entry = loaded.image.begin(); entry < loaded.image.end();
       entry += field(entry + 4, uint32_t{}) + field(entry + 8, uint64_t{})) {
    constexpr uint16_t kMachineCode = 2;
    if (field(entry, uint16_t{}) != kMachineCode) continue;
    architectures.insert(field(entry + 28, uint32_t{}));
  }
  return in_context([&] { *module = &loaded; });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  const std::string_view wanted = name;
  *function = wanted == "towline_sum"           ? &sum_kernel
              : wanted == "towline_reduce"      ? &reduce_kernel
              : wanted == "towline_compare"     ? &compare_kernel
              : wanted == "towline_add_changes" ? &add_kernel
                                                : reinterpret_cast<CUfunction>(module);
  const bool found = module->image.find(text(".entry ", name, '(')) != std::string_view::npos;
  return found ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned, unsigned, unsigned threads,
                        unsigned, unsigned, unsigned, CUstream stream, void** arguments, void**) {
  if (blocks == 0) return CUDA_ERROR_INVALID_VALUE;
  ++controls().launches;
  const auto argument = [&](int index) { return *static_cast<uint64_t*>(arguments[index]); };
  return in_context([&] {
    if (function == &reduce_kernel) {
      return queue_of(stream).reduce(*static_cast<ReducedTerms*>(arguments[0]));
    }
    if (function == &compare_kernel) {
      return queue_of(stream).compare(*static_cast<ComparedArrays*>(arguments[0]));
    }
    if (function == &add_kernel)
      return queue_of(stream).add(*static_cast<AddedChanges*>(arguments[0]));
    const auto kernel = function == &sum_kernel ? run_sum_kernel : run_kernel;
    queue_of(stream).launch([=, first = argument(0), second = argument(1), third = argument(2)] {
      kernel(first, second, third, blocks, threads);
    });
  });
}
// NOLINTEND(readability-identifier-naming)
