// This is a libnccl for ranks that are threads of one process, on the stand-in driver. As in a
// non-blocking communicator, a call takes effect only after its state has been asked for a few
// times.

#include <cuda_runtime_api.h>
#pragma GCC visibility push(default)
#include <nccl.h>
#pragma GCC visibility pop

#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

#include "simulated/controls.hpp"

namespace {

using Bytes = std::vector<std::byte>;

struct Network {
  std::mutex mutex;
  std::condition_variable changed;
  std::multiset<int> gpus;
  std::set<int> aborted;
  /// This has the rank of each kernel that has been launched and has not ended.
  std::multiset<int> running;
  /// The messages are queued by sender and receiver.
  std::map<std::pair<int, int>, std::deque<Bytes>> messages;
};

std::mutex networks_mutex;
std::deque<Network> networks;

std::byte* resolve(const void* address, size_t size) {
  return towline_driver_controls()->resolve(address, size);
}

/// One rank's view of the communicator. Each of the rank's kernels has a copy.
struct End {
  Network* network;
  int rank;
  int size;

  void send(int to, const void* from, size_t bytes) const {
    if (towline_nccl_controls()->silent == rank) return;
    const std::byte* start = resolve(from, bytes);
    const std::scoped_lock lock(network->mutex);
    network->messages[{rank, to}].emplace_back(start, start + bytes);
    network->changed.notify_all();
  }

  /// Waits for a message. It returns zeros once the communicator has been aborted.
  Bytes receive(int from, size_t bytes) const {
    std::unique_lock lock(network->mutex);
    std::deque<Bytes>& waiting = network->messages[{from, rank}];
    network->changed.wait(lock,
                          [&] { return !waiting.empty() || network->aborted.contains(rank); });
    if (waiting.empty()) return Bytes(bytes);
    Bytes message = std::move(waiting.front());
    waiting.pop_front();
    if (message.size() != bytes) std::abort();
    return message;
  }
};

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
struct ncclComm {
  End end;
  int gpu;
  void* stream = nullptr;
  /// Sends come first, so that a group cannot wait for itself.
  std::deque<std::function<void()>> steps = {};
  int polls_left = 0;
};

namespace {

thread_local bool in_group = false;
thread_local ncclComm* posted_to = nullptr;

ncclResult_t post(ncclComm* comm, cudaStream_t stream, bool first, std::function<void()> step) {
  if (!in_group || comm->polls_left > 0) return ncclInvalidUsage;
  posted_to = comm;
  comm->stream = stream;
  comm->steps.insert(first ? comm->steps.begin() : comm->steps.end(), std::move(step));
  return ncclSuccess;
}

}  // namespace

towline::test::NcclControls* towline_nccl_controls() {
  static towline::test::NcclControls controls;
  return &controls;
}

ncclResult_t ncclGetVersion(int* version) { return *version = NCCL_VERSION_CODE, ncclSuccess; }
const char* ncclGetLastError(ncclComm_t) { return ""; }

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclInvalidUsage ? "invalid usage" : "the network has failed";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  const std::scoped_lock lock(networks_mutex);
  const void* made = &networks.emplace_back();
  std::memcpy(id, static_cast<const void*>(&made), sizeof made);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  const int gpu = towline_driver_controls()->current();
  if (config->blocking != 0 || gpu < 0) return ncclInvalidArgument;
  void* address = nullptr;
  std::memcpy(static_cast<void*>(&address), &id, sizeof address);
  const std::scoped_lock made(networks_mutex);
  auto* network = static_cast<Network*>(address);
  *comm = new ncclComm{{network, rank, size}, gpu};
  ++towline_nccl_controls()->live;
  const std::scoped_lock lock(network->mutex);
  if (towline_nccl_controls()->silent != rank) network->gpus.insert(gpu);
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  Network& network = *comm->end.network;
  const std::scoped_lock lock(network.mutex);
  if (towline_nccl_controls()->broken == comm->end.rank)
    return *state = ncclRemoteError, ncclSuccess;
  if (std::ssize(network.gpus) < comm->end.size) return *state = ncclInProgress, ncclSuccess;
  if (std::ranges::adjacent_find(network.gpus) != network.gpus.end()) {
    return *state = ncclInvalidUsage, ncclSuccess;
  }
  if (std::exchange(comm->polls_left, std::max(comm->polls_left - 1, 0)) == 1) {
    ++towline_nccl_controls()->operations;
    const auto token = network.running.insert(comm->end.rank);
    towline_driver_controls()->launch(comm->stream,
                                      [&network, token, steps = std::move(comm->steps)] {
                                        for (const auto& step : steps) step();
                                        const std::scoped_lock ending(network.mutex);
                                        network.running.erase(token);
                                        network.changed.notify_all();
                                      });
    comm->steps.clear();
  }
  return *state = comm->polls_left > 0 ? ncclInProgress : ncclSuccess, ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  const std::unique_ptr<ncclComm> owned(comm);
  --towline_nccl_controls()->live;
  Network& network = *comm->end.network;
  std::unique_lock lock(network.mutex);
  network.aborted.insert(comm->end.rank);
  network.changed.notify_all();
  network.changed.wait(lock, [&] { return !network.running.contains(comm->end.rank); });
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() { return in_group = true, ncclSuccess; }

ncclResult_t ncclGroupEnd() {
  in_group = false;
  if (posted_to == nullptr) return ncclSuccess;
  posted_to->polls_left = 3;
  posted_to = nullptr;
  return ncclInProgress;
}

ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t, int to, ncclComm_t comm,
                      cudaStream_t stream) {
  return post(comm, stream, true, [=, end = comm->end] { end.send(to, from, count); });
}

ncclResult_t ncclRecv(void* into, size_t count, ncclDataType_t, int from, ncclComm_t comm,
                      cudaStream_t stream) {
  return post(comm, stream, false, [=, end = comm->end] {
    std::ranges::copy(end.receive(from, count), resolve(into, count));
  });
}

ncclResult_t ncclAllReduce(const void* from, void* into, size_t count, ncclDataType_t type,
                           ncclRedOp_t operation, ncclComm_t comm, cudaStream_t stream) {
  if (type != ncclInt32) return ncclInvalidArgument;
  return post(comm, stream, false, [=, end = comm->end] {
    const size_t bytes = count * sizeof(int32_t);
    for (int to = 0; to < end.size; ++to) end.send(to, from, bytes);
    auto* result = reinterpret_cast<int32_t*>(resolve(into, bytes));
    for (int rank = 0; rank < end.size; ++rank) {
      const Bytes term = end.receive(rank, bytes);
      for (size_t index = 0; index < count; ++index) {
        const int32_t next = reinterpret_cast<const int32_t*>(term.data())[index];
        int32_t& so_far = result[index];
        so_far = rank == 0              ? next
                 : operation == ncclSum ? so_far + next
                 : operation == ncclMin ? std::min(so_far, next)
                                        : std::max(so_far, next);
      }
    }
  });
}
// NOLINTEND(readability-identifier-naming)
