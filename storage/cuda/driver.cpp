#include <towline/common/shared_library.hpp>
#include <towline/storage/cuda/driver.hpp>

// cuda.h turns a name such as cuMemAlloc into that of the version that it declares.
#define TOWLINE_SPELL(symbol) #symbol
#define TOWLINE_BIND(slot, function) module.bind(slot, TOWLINE_SPELL(function))

namespace towline::cuda {
namespace {

std::string describe_result(const Driver& driver, CUresult result) {
  const char* words = nullptr;
  driver.get_error_string(result, &words);
  return words != nullptr ? words : text("CUDA error ", static_cast<int>(result));
}

Driver load_driver() {
  const SharedLibrary module("libcuda.so.1", "a driver for CUDA 12");
  Driver driver{};
  TOWLINE_BIND(driver.get_error_string, cuGetErrorString);
  TOWLINE_BIND(driver.device_get_count, cuDeviceGetCount);
  TOWLINE_BIND(driver.device_get, cuDeviceGet);
  TOWLINE_BIND(driver.device_get_attribute, cuDeviceGetAttribute);
  TOWLINE_BIND(driver.device_get_pci_bus_id, cuDeviceGetPCIBusId);
  TOWLINE_BIND(driver.primary_context_retain, cuDevicePrimaryCtxRetain);
  TOWLINE_BIND(driver.context_push, cuCtxPushCurrent);
  TOWLINE_BIND(driver.context_pop, cuCtxPopCurrent);
  TOWLINE_BIND(driver.exchange_capture_mode, cuThreadExchangeStreamCaptureMode);
  TOWLINE_BIND(driver.mem_alloc, cuMemAlloc);
  TOWLINE_BIND(driver.mem_free, cuMemFree);
  TOWLINE_BIND(driver.mem_host_register, cuMemHostRegister);
  TOWLINE_BIND(driver.mem_host_unregister, cuMemHostUnregister);
  TOWLINE_BIND(driver.memset_async, cuMemsetD8Async);
  TOWLINE_BIND(driver.memcpy_async, cuMemcpyAsync);
  TOWLINE_BIND(driver.pointer_get_attributes, cuPointerGetAttributes);
  TOWLINE_BIND(driver.pointer_set_attribute, cuPointerSetAttribute);
  TOWLINE_BIND(driver.mem_get_handle_for_address_range, cuMemGetHandleForAddressRange);
  TOWLINE_BIND(driver.flush_rdma_writes, cuFlushGPUDirectRDMAWrites);
  TOWLINE_BIND(driver.ipc_get_mem_handle, cuIpcGetMemHandle);
  TOWLINE_BIND(driver.ipc_open_mem_handle, cuIpcOpenMemHandle);
  TOWLINE_BIND(driver.ipc_close_mem_handle, cuIpcCloseMemHandle);
  TOWLINE_BIND(driver.stream_create, cuStreamCreateWithPriority);
  TOWLINE_BIND(driver.stream_destroy, cuStreamDestroy);
  TOWLINE_BIND(driver.stream_is_capturing, cuStreamIsCapturing);
  TOWLINE_BIND(driver.stream_synchronize, cuStreamSynchronize);
  TOWLINE_BIND(driver.stream_wait_event, cuStreamWaitEvent);
  TOWLINE_BIND(driver.event_create, cuEventCreate);
  TOWLINE_BIND(driver.event_destroy, cuEventDestroy);
  TOWLINE_BIND(driver.event_record, cuEventRecord);
  TOWLINE_BIND(driver.event_query, cuEventQuery);
  TOWLINE_BIND(driver.event_synchronize, cuEventSynchronize);
  TOWLINE_BIND(driver.module_load_data, cuModuleLoadData);
  TOWLINE_BIND(driver.module_get_function, cuModuleGetFunction);
  TOWLINE_BIND(driver.launch_kernel, cuLaunchKernel);
  decltype(&cuInit) init = nullptr;
  TOWLINE_BIND(init, cuInit);
  if (const CUresult result = init(0); result != CUDA_SUCCESS) {
    throw ResourceError("the driver does not start: ", describe_result(driver, result));
  }
  return driver;
}

}  // namespace

const Driver& Driver::get() {
  static const Driver kDriver = load_driver();
  return kDriver;
}

Context::Context(int ordinal) : ordinal_(ordinal) {
  const Driver& driver = Driver::get();
  int count = 0;
  check(driver.device_get_count(&count), "count the GPUs");
  if (ordinal < 0 || ordinal >= count) throw ResourceError("this process sees ", count, " GPUs");
  check(driver.device_get(&device_, ordinal), "find the GPU");
  check(driver.primary_context_retain(&context_, device_), "make a context");
}

int Context::attribute(CUdevice_attribute which) const {
  int value = 0;
  // A driver that is older than an attribute lacks what it stands for.
  return Driver::get().device_get_attribute(&value, which, device_) == CUDA_SUCCESS ? value : 0;
}

void Context::check(CUresult result, std::string_view action) const {
  if (result == CUDA_SUCCESS) return;
  throw ResourceError("cannot ", action, " on cuda:", ordinal_, ": ",
                      describe_result(Driver::get(), result));
}

// NOLINTBEGIN(bugprone-exception-escape): where there is a context, the driver has been loaded.
Context::Scope::Scope(const Context& context) noexcept
    : pushed_(Driver::get().context_push(context.context_) == CUDA_SUCCESS) {
  if (pushed_) Driver::get().exchange_capture_mode(&mode_);
}

Context::Scope::~Scope() {
  if (!pushed_) return;
  Driver::get().exchange_capture_mode(&mode_);
  CUcontext popped = nullptr;
  Driver::get().context_pop(&popped);
}
// NOLINTEND(bugprone-exception-escape)

}  // namespace towline::cuda
