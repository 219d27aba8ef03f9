#include <towline/storage/cuda/driver.hpp>

namespace towline::cuda {
namespace {

std::string describe_result(const Driver& driver, CUresult result) {
  const char* words = nullptr;
  driver.get_error_string(result, &words);
  return words != nullptr ? words : text("CUDA error ", static_cast<int>(result));
}

Driver load_driver() {
  Driver driver;
  if (const CUresult result = driver.init(0); result != CUDA_SUCCESS) {
    throw ResourceError("the driver does not start: ", describe_result(driver, result));
  }
  return driver;
}

}  // namespace

const Driver& Driver::get() {
  static const Driver kDriver = load_driver();
  return kDriver;
}

PrimaryContext::PrimaryContext(int ordinal) : ordinal_(ordinal) {
  const Driver& driver = Driver::get();
  int count = 0;
  check(driver.device_get_count(&count), "count the GPUs");
  if (ordinal < 0 || ordinal >= count) throw ResourceError("this process sees ", count, " GPUs");
  check(driver.device_get(&device_, ordinal), "find the GPU");
  check(driver.primary_context_retain(&context_, device_), "make a context");
}

int PrimaryContext::attribute(CUdevice_attribute which) const {
  int value = 0;
  // A driver that does not know an attribute lacks that feature, so a failure counts as zero.
  return Driver::get().device_get_attribute(&value, which, device_) == CUDA_SUCCESS ? value : 0;
}

void PrimaryContext::check(CUresult result, std::string_view action) const {
  if (result == CUDA_SUCCESS) return;
  throw ResourceError("cannot ", action, " on cuda:", ordinal_, ": ",
                      describe_result(Driver::get(), result));
}

// NOLINTBEGIN(bugprone-exception-escape): where there is a context, the driver has been loaded.
PrimaryContext::Scope::Scope(const PrimaryContext& context) noexcept
    : pushed_(Driver::get().context_push(context.context_) == CUDA_SUCCESS) {
  if (pushed_) Driver::get().exchange_capture_mode(&mode_);
}

PrimaryContext::Scope::~Scope() {
  if (!pushed_) return;
  Driver::get().exchange_capture_mode(&mode_);
  CUcontext popped = nullptr;
  Driver::get().context_pop(&popped);
}
// NOLINTEND(bugprone-exception-escape)

}  // namespace towline::cuda
