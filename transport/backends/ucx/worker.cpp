#include <fcntl.h>

#include <thread>

#include <towline/transport/backends/ucx/worker.hpp>

namespace towline::ucx {
namespace {

// A worker runs at most this many rounds before the loop's other workers get their turn.
constexpr int kRoundsPerTurn = 32;

}  // namespace

UcxWorker::UcxWorker(Loop& loop, const UcxContext& context)
    : loop_(loop), context_(context.handle()) {
  ucp_worker_params_t wanted{};
  wanted.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
  wanted.thread_mode = UCS_THREAD_MODE_SERIALIZED;
  ucp_worker_h made = nullptr;
  to_status(ucp().worker_create(context_.get(), &wanted, &made), "make a worker").check();
  worker_.reset(made);

  ucp_worker_attr_t granted{};
  granted.field_mask = UCP_WORKER_ATTR_FIELD_THREAD_MODE | UCP_WORKER_ATTR_FIELD_ADDRESS;
  to_status(ucp().worker_query(made, &granted), "query a worker").check();
  const std::shared_ptr<ucp_address_t> address(
      granted.address, [&](ucp_address_t* spent) { ucp().worker_release_address(made, spent); });
  address_.assign(reinterpret_cast<const char*>(address.get()), granted.address_length);
  if (granted.thread_mode == UCS_THREAD_MODE_SINGLE) {
    throw ResourceError("this UCX lets no worker change threads (build it with --enable-mt)");
  }

  int signal = -1;
  to_status(ucp().worker_get_efd(made, &signal), "wait for events").check();
  Descriptor copy(::fcntl(signal, F_DUPFD_CLOEXEC, 0));
  if (!copy) throw_errno(errno, "cannot watch a UCX worker");
  event_watch_.emplace(loop, std::move(copy));
}

bool UcxWorker::progress_until(const std::function<bool()>& done, Duration limit) {
  for (const auto deadline = Clock::now() + limit; !done();) {
    if (Clock::now() > deadline) return false;
    if (ucp().worker_progress(handle()) == 0) {
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
  }
  return true;
}

void UcxWorker::run(std::function<bool()> each_round) {
  each_round_ = std::move(each_round);
  pump();
}

void UcxWorker::pump() {
  for (int round = 0; round < kRoundsPerTurn; ++round) {
    if (!worker_ || !event_watch_ || !each_round_) return;
    const bool progressed = ucp().worker_progress(handle()) != 0;
    if (each_round_() || progressed || ucp().worker_arm(handle()) == UCS_ERR_BUSY) continue;
    event_watch_->when_readable([self = shared_from_this()] { self->pump(); });
    return;
  }
  if (std::exchange(yielded_, true)) return;
  loop_.post([self = shared_from_this()] {
    self->yielded_ = false;
    self->pump();
  });
}

void UcxWorker::destroy() {
  if (event_watch_) event_watch_->close();
  worker_.reset();
  each_round_ = nullptr;
}

}  // namespace towline::ucx
