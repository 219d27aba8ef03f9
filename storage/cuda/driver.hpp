#pragma once

#include <cuda.h>

#include <array>
#include <memory>

#include <towline/common/shared_library.hpp>
#include <towline/storage/cuda/capture_info.hpp>

namespace towline::cuda {

/// Holds libcuda's functions. They are loaded at run time, so that one build also starts on a
/// machine without the library. Only this folder calls them, from any thread.
struct Driver {
  /// Loads the driver on first use. Throws if it is not installed, or finds no GPU.
  static const Driver& get();

  SharedLibrary library{"libcuda.so.1", "a driver for CUDA 12"};
  TOWLINE_FUNCTION(get_error_string, cuGetErrorString);
  TOWLINE_FUNCTION(device_get_count, cuDeviceGetCount);
  TOWLINE_FUNCTION(device_get, cuDeviceGet);
  TOWLINE_FUNCTION(device_get_attribute, cuDeviceGetAttribute);
  TOWLINE_FUNCTION(device_get_pci_bus_id, cuDeviceGetPCIBusId);
  TOWLINE_FUNCTION(primary_context_retain, cuDevicePrimaryCtxRetain);
  TOWLINE_FUNCTION(context_push, cuCtxPushCurrent);
  TOWLINE_FUNCTION(context_pop, cuCtxPopCurrent);
  TOWLINE_FUNCTION(exchange_capture_mode, cuThreadExchangeStreamCaptureMode);
  TOWLINE_FUNCTION(mem_alloc, cuMemAlloc);
  TOWLINE_FUNCTION(mem_free, cuMemFree);
  TOWLINE_FUNCTION(mem_host_register, cuMemHostRegister);
  TOWLINE_FUNCTION(mem_host_unregister, cuMemHostUnregister);
  TOWLINE_FUNCTION(memset_async, cuMemsetD8Async);
  TOWLINE_FUNCTION(memcpy_async, cuMemcpyAsync);
  TOWLINE_FUNCTION(pointer_get_attributes, cuPointerGetAttributes);
  TOWLINE_FUNCTION(pointer_set_attribute, cuPointerSetAttribute);
  TOWLINE_FUNCTION(mem_get_handle_for_address_range, cuMemGetHandleForAddressRange);
  TOWLINE_FUNCTION(flush_rdma_writes, cuFlushGPUDirectRDMAWrites);
  TOWLINE_FUNCTION(ipc_get_mem_handle, cuIpcGetMemHandle);
  TOWLINE_FUNCTION(ipc_open_mem_handle, cuIpcOpenMemHandle);
  TOWLINE_FUNCTION(ipc_close_mem_handle, cuIpcCloseMemHandle);
  TOWLINE_FUNCTION(mem_retain_handle, cuMemRetainAllocationHandle);
  TOWLINE_FUNCTION(mem_release, cuMemRelease);
  TOWLINE_FUNCTION(mem_export, cuMemExportToShareableHandle);
  TOWLINE_FUNCTION(mem_import, cuMemImportFromShareableHandle);
  TOWLINE_FUNCTION(mem_address_reserve, cuMemAddressReserve);
  TOWLINE_FUNCTION(mem_address_free, cuMemAddressFree);
  TOWLINE_FUNCTION(mem_map, cuMemMap);
  TOWLINE_FUNCTION(mem_unmap, cuMemUnmap);
  TOWLINE_FUNCTION(mem_set_access, cuMemSetAccess);
  TOWLINE_FUNCTION(stream_create, cuStreamCreateWithPriority);
  TOWLINE_FUNCTION(stream_destroy, cuStreamDestroy);
  TOWLINE_FUNCTION(stream_capture_info, cuStreamGetCaptureInfo_v2);
  TOWLINE_FUNCTION(stream_synchronize, cuStreamSynchronize);
  TOWLINE_FUNCTION(stream_wait_event, cuStreamWaitEvent);
  TOWLINE_FUNCTION(event_create, cuEventCreate);
  TOWLINE_FUNCTION(event_destroy, cuEventDestroy);
  TOWLINE_FUNCTION(event_record, cuEventRecord);
  TOWLINE_FUNCTION(event_query, cuEventQuery);
  TOWLINE_FUNCTION(event_synchronize, cuEventSynchronize);
  TOWLINE_FUNCTION(module_load_data, cuModuleLoadData);
  TOWLINE_FUNCTION(module_get_function, cuModuleGetFunction);
  TOWLINE_FUNCTION(launch_kernel, cuLaunchKernel);
  TOWLINE_FUNCTION(init, cuInit);
};

/// Makes driver calls in one GPU's primary context, which is never released. Each Gpu owns one. Any
/// thread may use it.
class PrimaryContext {
 public:
  explicit PrimaryContext(int ordinal);

  int ordinal() const { return ordinal_; }
  CUdevice device() const { return device_; }
  int attribute(CUdevice_attribute which) const;

  /// Throws "cannot <action> on cuda:0: <reason>", unless `result` is a success.
  void check(CUresult result, std::string_view action) const;

  /// Makes the context current on this thread while the scope lives, and then restores the thread.
  ///
  /// It also exempts the thread from the ban on calls such as `cuEventQuery` that another thread's
  /// graph capture imposes. None of those calls is part of any graph.
  class Scope {
   public:
    explicit Scope(const PrimaryContext& context) noexcept;
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    /// False if the context could not be made current, as after a fork or during the exit. The
    /// calls in the scope then fail, and say why.
    bool pushed_;
    CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
  };

  /// Calls `function(arguments...)` in a Scope, and checks its result.
  template <class Function, class... Arguments>
  void call(std::string_view action, Function Driver::* function, Arguments... arguments) const {
    const Scope scope(*this);
    check((Driver::get().*function)(arguments...), action);
  }

  /// Returns the owner of a driver handle. It calls `release(arguments...)` when its last copy is
  /// dropped.
  template <class Function, class... Arguments>
  std::shared_ptr<void> release_guard(Function Driver::* release, Arguments... arguments) const {
    return {nullptr, [this, release, arguments...](void* /*nothing*/) {
              const Scope scope(*this);
              (Driver::get().*release)(arguments...);
            }};
  }

  /// Returns the driver's attributes of an address. They are zeros for an address that it does not
  /// know.
  template <size_t kCount>
  std::array<uint64_t, kCount> pointer_attributes(
      uint64_t address, std::array<CUpointer_attribute, kCount> which) const {
    std::array<uint64_t, kCount> values{};  // A narrower attribute fills the low bytes.
    std::array<void*, kCount> places{};
    for (size_t index = 0; index < kCount; ++index) places.at(index) = &values.at(index);
    call("look up an address", &Driver::pointer_get_attributes, kCount, which.data(), places.data(),
         address);
    return values;
  }

 private:
  int ordinal_;
  CUdevice device_ = 0;
  CUcontext context_ = nullptr;
};

}  // namespace towline::cuda
