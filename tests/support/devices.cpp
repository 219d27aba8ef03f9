#include "support/devices.hpp"

#include <dlfcn.h>

#include <filesystem>

#include <towline/storage/cuda/cuda.hpp>

#include "simulated/host_device.hpp"

namespace towline::test {
namespace {

std::string chosen_memory;
Device* chosen_device = nullptr;

Device& first_gpu(bool stand_in) {
  void* loaded = ::dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  if (loaded != nullptr && (::dlsym(loaded, "towline_driver_controls") != nullptr) != stand_in) {
    throw NotFoundError("this process has loaded another CUDA driver");
  }
  if (stand_in && find_in_stand_in("libcuda.so.1", "cuInit") == nullptr) {
    throw NotFoundError("this build has no CUDA");
  }
  return cuda::device(0);
}

}  // namespace

Status use_memory(const std::string& kind) {
  return attempt([&] {
    if (kind == "standin" || kind == "cuda") {
      chosen_device = &first_gpu(kind == "standin");
    } else if (kind == "simulated" || kind == "gpudirect") {
      chosen_device = &HostDevice::get(kind == "gpudirect" ? HostDevice::kOpenToNics : 0);
    } else if (kind.empty()) {
      chosen_device = nullptr;
    } else {
      throw InvalidArgumentError("there is no memory ", quote(kind));
    }
    chosen_memory = kind;
  });
}

const std::string& test_memory() { return chosen_memory; }
Device* test_device() { return chosen_device; }

void* find_in_stand_in(const std::string& library, const char* function) {
  const auto build = std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path();
  const auto path = build / "simulated" / library;
  if (!std::filesystem::exists(path)) return nullptr;
  void* loaded = ::dlopen(path.c_str(), RTLD_NOW);
  if (loaded == nullptr) throw ResourceError(::dlerror());
  return ::dlsym(loaded, function);
}

DriverControls& driver_controls() {
  return *reinterpret_cast<decltype(&towline_driver_controls)>(
      find_in_stand_in("libcuda.so.1", "towline_driver_controls"))();
}

}  // namespace towline::test
