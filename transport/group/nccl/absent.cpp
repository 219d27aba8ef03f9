// This file replaces the rest of this folder in a build without NCCL. No Communicator can be made.

#include <towline/transport/group/nccl/communicator.hpp>

namespace towline::nccl {
namespace {

[[noreturn]] void refuse() {
  throw ResourceError("Towline was built without NCCL (build it where nccl.h and nvcc are)");
}

}  // namespace

std::string version() { refuse(); }
void make_id(Device&, std::span<std::byte>) { refuse(); }
bool can_reduce(DType) { return false; }

Communicator::Communicator(Device& device, std::span<const std::byte>, int, int, const AbortCheck&)
    : device_(device) {
  refuse();
}

void Communicator::exchange(std::span<const RankBuffer>, std::span<const RankBuffer>,
                            const AbortCheck&) {
  refuse();
}
std::shared_ptr<const Mark> Communicator::launch_exchange(std::span<const RankBuffer>,
                                                          std::span<const RankBuffer>,
                                                          const AbortCheck&) {
  refuse();
}
void Communicator::wait_until(const std::function<bool()>&, const AbortCheck&) { refuse(); }
void Communicator::abort() { refuse(); }
void Communicator::all_reduce(const TensorSet&, Reduction, const AbortCheck&) { refuse(); }

}  // namespace towline::nccl
