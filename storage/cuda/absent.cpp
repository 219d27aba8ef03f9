// This file replaces the rest of this folder in a build without CUDA.

#include <towline/common/error.hpp>
#include <towline/storage/cuda/cuda.hpp>
#include <towline/storage/cuda/queue_checksum.hpp>

namespace towline::cuda {
namespace {

constexpr std::string_view kWhy = "Towline was built without CUDA (build it where nvcc is on PATH)";

[[noreturn]] void refuse(int ordinal) {
  throw ResourceError("cannot use cuda:", ordinal, ": ", kWhy);
}

}  // namespace

int device_count() { throw NotFoundError(kWhy); }

Device& device(int ordinal) { refuse(ordinal); }

std::shared_ptr<Stream> stream(int ordinal, void* /*handle*/) { refuse(ordinal); }

const Framework* work_with(const Framework* /*framework*/) { return nullptr; }

// NOLINTNEXTLINE(performance-unnecessary-value-param)
std::shared_ptr<Allocation> adopt(int ordinal, Region /*region*/, std::shared_ptr<const void>) {
  refuse(ordinal);
}

void queue_checksum(Region /*bytes*/, Sums& /*sums*/, Stream& stream) {
  refuse(stream.device().ordinal());
}

}  // namespace towline::cuda
