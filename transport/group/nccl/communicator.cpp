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

// A small collective ends sooner than a sleeping thread would wake.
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
  check(Library::get().get_version(&code), "say its version");
  return text("NCCL ", code / 10'000, '.', code / 100 % 100, '.', code % 100);
}

void make_id(Device& device, std::span<std::byte> id) {
  const std::shared_ptr<void> entered = device.enter();
  ncclUniqueId made{};
  check(Library::get().get_unique_id(&made), "start");
  std::memcpy(id.data(), &made, sizeof made);
}

bool can_reduce(DType dtype) { return type_of(dtype).has_value(); }

Communicator::Communicator(Device& device, std::span<const std::byte> id, int rank, int size,
                           const Watch& watch)
    : device_(device) {
  const std::shared_ptr<void> entered = device.enter();
  ncclUniqueId shared{};
  std::memcpy(&shared, id.data(), sizeof shared);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  ncclComm_t made = nullptr;
  const ncclResult_t begun = Library::get().init_rank(&made, size, shared, rank, &config);
  if (made != nullptr) {
    // Unlike ncclCommDestroy, this needs nothing of the other ranks.
    handle_.reset(made, [&device, process = ProcessMark()](ncclComm_t spent) {
      if (process.inherited()) return;
      const std::shared_ptr<void> again = device.enter();
      Library::get().abort(spent);
    });
  }
  check(begun, "start");
  poll([] { return true; }, watch);
}

void Communicator::poll(const std::function<bool()>& done, const Watch& watch) {
  for (const auto start = Clock::now();;) {
    ncclResult_t state = ncclSuccess;
    check(Library::get().get_async_error(handle_.get(), &state), "report its state");
    check(state, "go on");
    if (state == ncclSuccess && done()) return;
    watch();
    Clock::now() - start < kLongestSpin ? std::this_thread::yield() : pause_interruptibly(kPause);
  }
}

void Communicator::run(const std::function<void(void*)>& post, const Watch& watch) try {
  const std::shared_ptr<Stream> stream = device_.current_stream();
  const std::shared_ptr<void> entered = device_.enter();
  check(Library::get().group_start(), "start an operation");
  const Status posted = attempt([&] { post(stream->handle()); });
  const ncclResult_t ended = Library::get().group_end();
  posted.check();
  check(ended, "launch an operation");
  // Until then the kernel may not be on the stream, and a mark would come before it.
  poll([] { return true; }, watch);
  poll([mark = stream->mark()] { return mark->reached(); }, watch);
} catch (...) {
  handle_ = nullptr;  // Before the caller frees what a kernel may be using, or about to.
  throw;
}

void Communicator::exchange(std::span<const Parcel> send, std::span<const Parcel> receive,
                            const Watch& watch) {
  const auto post_each = [&](auto call, std::span<const Parcel> parcels, void* stream) {
    for (const auto& [rank, bytes] : parcels) {
      if (bytes.size() == 0) continue;
      check(call(bytes.spans()[0].data, bytes.size(), ncclUint8, rank, handle_.get(),
                 static_cast<cudaStream_t>(stream)),
            text("reach rank ", rank));
    }
  };
  run(
      [&](void* stream) {
        post_each(Library::get().send, send, stream);
        post_each(Library::get().receive, receive, stream);
      },
      watch);
}

void Communicator::all_reduce(const TensorSet& tensors, Reduction reduction, const Watch& watch) {
  constexpr std::array kOperations{ncclSum, ncclMin, ncclMax};
  run(
      [&](void* stream) {
        for (const auto& [name, view] : tensors.layout().entries()) {
          if (view.numel() == 0) continue;
          std::byte* data = tensors.memory().spans()[0].data + view.offset;
          check(Library::get().all_reduce(data, data, view.numel(),
                                          type_of(view.dtype).value_or(ncclNumTypes),
                                          kOperations.at(static_cast<size_t>(reduction)),
                                          handle_.get(), static_cast<cudaStream_t>(stream)),
                "reduce");
        }
      },
      watch);
}

}  // namespace towline::nccl
