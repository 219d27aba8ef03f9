#pragma once

#include <cuda.h>

#include <array>
#include <memory>

#include <towline/common/error.hpp>

namespace towline::cuda {

/// libcuda, loaded at run time so that one build also starts on a machine without it.
struct Driver {
  /// Throws when it is not installed, or finds no GPU.
  static const Driver& get();

  decltype(&cuGetErrorString) get_error_string;
  decltype(&cuDeviceGetCount) device_get_count;
  decltype(&cuDeviceGet) device_get;
  decltype(&cuDeviceGetAttribute) device_get_attribute;
  decltype(&cuDeviceGetPCIBusId) device_get_pci_bus_id;
  decltype(&cuDevicePrimaryCtxRetain) primary_context_retain;
  decltype(&cuCtxPushCurrent) context_push;
  decltype(&cuCtxPopCurrent) context_pop;
  decltype(&cuThreadExchangeStreamCaptureMode) exchange_capture_mode;
  decltype(&cuMemAlloc) mem_alloc;
  decltype(&cuMemFree) mem_free;
  decltype(&cuMemHostRegister) mem_host_register;
  decltype(&cuMemHostUnregister) mem_host_unregister;
  decltype(&cuMemsetD8Async) memset_async;
  decltype(&cuMemcpyAsync) memcpy_async;
  decltype(&cuPointerGetAttributes) pointer_get_attributes;
  decltype(&cuPointerSetAttribute) pointer_set_attribute;
  decltype(&cuMemGetHandleForAddressRange) mem_get_handle_for_address_range;
  decltype(&cuFlushGPUDirectRDMAWrites) flush_rdma_writes;
  decltype(&cuIpcGetMemHandle) ipc_get_mem_handle;
  decltype(&cuIpcOpenMemHandle) ipc_open_mem_handle;
  decltype(&cuIpcCloseMemHandle) ipc_close_mem_handle;
  decltype(&cuStreamCreateWithPriority) stream_create;
  decltype(&cuStreamDestroy) stream_destroy;
  decltype(&cuStreamIsCapturing) stream_is_capturing;
  decltype(&cuStreamSynchronize) stream_synchronize;
  decltype(&cuStreamWaitEvent) stream_wait_event;
  decltype(&cuEventCreate) event_create;
  decltype(&cuEventDestroy) event_destroy;
  decltype(&cuEventRecord) event_record;
  decltype(&cuEventQuery) event_query;
  decltype(&cuEventSynchronize) event_synchronize;
  decltype(&cuModuleLoadData) module_load_data;
  decltype(&cuModuleGetFunction) module_get_function;
  decltype(&cuLaunchKernel) launch_kernel;
};

/// One GPU's primary context. It is never released. Any thread may use it.
class Context {
 public:
  explicit Context(int ordinal);

  int ordinal() const { return ordinal_; }
  CUdevice device() const { return device_; }
  int attribute(CUdevice_attribute which) const;

  /// Throws "cannot <action> on cuda:0: <reason>", unless `result` is a success.
  void check(CUresult result, std::string_view action) const;

  /// Makes the context current on this thread, and then leaves the thread as it was.
  ///
  /// It also exempts the thread from the ban on calls such as `cuEventQuery` that another thread's
  /// graph capture imposes. None of those calls is part of any graph.
  class Scope {
   public:
    explicit Scope(const Context& context) noexcept;
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    /// If not, as after a fork or during the exit, the calls in the scope fail and say why.
    bool pushed_;
    CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
  };

  /// `function(arguments...)` in a scope, checked.
  template <class Function, class... Arguments>
  void call(std::string_view action, Function Driver::* function, Arguments... arguments) const {
    const Scope scope(*this);
    check((Driver::get().*function)(arguments...), action);
  }

  /// Owns a handle: calls `release(arguments...)` when the last copy of the result is gone.
  template <class Function, class... Arguments>
  std::shared_ptr<void> releasing(Function Driver::* release, Arguments... arguments) const {
    return {nullptr, [this, release, arguments...](void* /*nothing*/) {
              const Scope scope(*this);
              (Driver::get().*release)(arguments...);
            }};
  }

  /// What the driver knows of an address: zeros, for one that it does not know.
  template <size_t kCount>
  std::array<uint64_t, kCount> ask_about(uint64_t address,
                                         std::array<CUpointer_attribute, kCount> which) const {
    std::array<uint64_t, kCount> values{};  // Those of a narrower type fill the low bytes.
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
