#include <array>
#include <cstring>
#include <thread>

#include <towline/common/process.hpp>
#include <towline/common/wait.hpp>
#include <towline/transport/group/nccl/communicator.hpp>
#include <towline/transport/group/nccl/library.hpp>

namespace towline::nccl {
namespace {

static_assert(sizeof(ncclUniqueId) == kIdBytes);

// A wait spins at first, since a small collective ends sooner than a sleeping thread would wake.
constexpr auto kLongestSpin = std::chrono::microseconds(200);
constexpr auto kPause = std::chrono::microseconds(50);

std::optional<ncclDataType_t> type_of(DType dtype) {
  constexpr auto kTypes = std::to_array<std::pair<std::string_view, ncclDataType_t>>({
      {"int8", ncclInt8},
      {"uint8", ncclUint8},
      {"int32", ncclInt32},
      {"int64", ncclInt64},
      {"float16", ncclFloat16},
      {"bfloat16", ncclBfloat16},
      {"float32", ncclFloat32},
      {"float64", ncclFloat64},
  });
  for (const auto& [name, type] : kTypes) {
    if (name == dtype.name()) return type;
  }
  return std::nullopt;
}

}  // namespace

std::string version() {
  int code = 0;
  check(nccl_library().get_version(&code), "say its version");
  return text("NCCL ", code / 10'000, '.', code / 100 % 100, '.', code % 100);
}

void make_id(Device& device, std::span<std::byte> id) {
  const std::shared_ptr<void> entered = device.enter();
  ncclUniqueId made{};
  check(nccl_library().get_unique_id(&made), "start");
  std::memcpy(id.data(), &made, sizeof made);
}

bool can_reduce(DType dtype) { return type_of(dtype).has_value(); }

Communicator::Communicator(Device& device, std::span<const std::byte> id, int rank, int size,
                           const AbortCheck& check_abort)
    : device_(device) {
  const std::shared_ptr<void> entered = device.enter();
  ncclUniqueId shared{};
  std::memcpy(&shared, id.data(), sizeof shared);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  ncclComm_t made = nullptr;
  const ncclResult_t begun = nccl_library().init_rank(&made, size, shared, rank, &config);
  if (made != nullptr) {
    // The deleter aborts, because unlike ncclCommDestroy that needs nothing of the other ranks.
    handle_.reset(made, [&device, process = ProcessMark()](ncclComm_t spent) {
      if (process.inherited()) return;
      const std::shared_ptr<void> again = device.enter();
      nccl_library().abort(spent);
    });
  }
  check(begun, "start");
  wait_until([] { return true; }, check_abort);
}

void Communicator::abort() {
  const std::scoped_lock lock(mutex_);
  handle_ = nullptr;
}

void Communicator::while_alive(const AbortCheck& check_abort, const std::function<void()>& call) {
  if (const std::scoped_lock lock(mutex_); handle_) {
    call();
    return;
  }
  check_abort();  // This knows the cause.
  throw ResourceError("NCCL has been aborted");
}

void Communicator::wait_until(const std::function<bool()>& done,
                              const AbortCheck& check_abort) try {
  const std::shared_ptr<void> entered = device_.enter();
  for (const auto start = Clock::now();;) {
    // This is asked first, since an abort also ends the work that it waits for.
    const bool is_done = done();
    ncclResult_t state = ncclSuccess;
    while_alive(check_abort, [&] {
      check(nccl_library().get_async_error(handle_.get(), &state), "report its state");
    });
    check(state, "go on");
    if (state == ncclSuccess && is_done) return;
    check_abort();
    Clock::now() - start < kLongestSpin ? std::this_thread::yield() : pause_interruptibly(kPause);
  }
} catch (...) {
  abort();  // This ends any kernel before the caller frees the memory that it uses.
  throw;
}

std::shared_ptr<const Mark> Communicator::launch(const AbortCheck& check_abort,
                                                 const std::function<void(void*)>& post) try {
  const std::shared_ptr<Stream> stream = device_.current_stream();
  const std::shared_ptr<void> entered = device_.enter();
  while_alive(check_abort, [&] {
    check(nccl_library().group_start(), "start an operation");
    const Status posted = attempt([&] { post(stream->handle()); });
    const ncclResult_t ended = nccl_library().group_end();
    posted.check();
    check(ended, "launch an operation");
  });
  // The kernel may not be on the stream until NCCL's call has finished, so the mark waits for that.
  wait_until([] { return true; }, check_abort);
  return stream->mark();
} catch (...) {
  abort();
  throw;
}

void Communicator::exchange(std::span<const RankBuffer> send, std::span<const RankBuffer> receive,
                            const AbortCheck& check_abort) {
  const auto mark = launch_exchange(send, receive, check_abort);
  wait_until([&] { return mark->reached(); }, check_abort);
}

std::shared_ptr<const Mark> Communicator::launch_exchange(std::span<const RankBuffer> send,
                                                          std::span<const RankBuffer> receive,
                                                          const AbortCheck& check_abort) {
  const auto post_each = [&](auto call, std::span<const RankBuffer> buffers, cudaStream_t stream) {
    for (const auto& [rank, bytes] : buffers) {
      if (bytes.size() == 0) continue;
      check(call(bytes.spans()[0].data, bytes.size(), ncclUint8, rank, handle_.get(), stream),
            text("reach rank ", rank));
    }
  };
  return launch(check_abort, [&](void* stream) {
    post_each(nccl_library().send, send, static_cast<cudaStream_t>(stream));
    post_each(nccl_library().receive, receive, static_cast<cudaStream_t>(stream));
  });
}

void Communicator::all_reduce(const TensorSet& tensors, Reduction reduction,
                              const AbortCheck& check_abort) {
  constexpr std::array kOperations{ncclSum, ncclMin, ncclMax};
  const auto mark = launch(check_abort, [&](void* stream) {
    for (const auto& [name, view] : tensors.layout().entries()) {
      if (view.numel() == 0) continue;
      std::byte* data = tensors.memory().spans()[0].data + view.offset;
      check(nccl_library().all_reduce(data, data, view.numel(),
                                      type_of(view.dtype).value_or(ncclNumTypes),
                                      kOperations.at(static_cast<size_t>(reduction)), handle_.get(),
                                      static_cast<cudaStream_t>(stream)),
            "reduce");
    }
  });
  wait_until([&] { return mark->reached(); }, check_abort);
}

}  // namespace towline::nccl
