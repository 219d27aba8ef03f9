#include <algorithm>

#include <towline/common/debug.hpp>
#include <towline/transport/backend/local_keys.hpp>
#include <towline/transport/backends/ucx/link.hpp>

namespace towline::ucx {

UcxLink::UcxLink(Loop& loop, UcxContext& context, LinkSetup setup)
    : loop_(loop),
      context_(context),
      setup_(std::move(setup)),
      worker_(std::make_shared<UcxWorker>(loop, context)),
      stalls_(loop, context.options().peer_timeout) {}

void UcxLink::connect() {
  const AgentOptions& options = context_.options();
  const std::string reply = setup_.exchange({});
  const Status status = attempt([&] {
    const auto answer = decode<UcxAnswer>(reply);
    const UcxGrantKeys sample(decode<UcxKeys>(answer.probe_keys), 1);
    for (const bool urgent_only : {true, false}) {
      UcxEndpoint& endpoint = endpoints_.emplace_back(*worker_, answer.worker_address,
                                                      context_.max_message(), urgent_only);
      endpoint.probe(sample);
      const auto answered = [&] {
        endpoint.reap(*setup_.backlog);
        endpoint.failure().check();
        return !endpoint.busy();
      };
      if (!worker_->progress_until(answered, options.connect_timeout)) {
        throw ConnectionError("no answer within ", format_duration(options.connect_timeout),
                              " over ", describe());
      }
    }
  });
  if (!status.ok()) shut();
  if (options.nic.empty()) status.within("with no `nic`, ucx reaches only this host").check();
  status.check();
  TOWLINE_DEBUG("link to ", setup_.peer, ": both endpoints are up on ", describe());
  // The function is made here and not in the task, so that a failed allocation fails the connect.
  std::function<bool()> each_round = [self = shared_from_this()] { return self->reap_and_post(); };
  loop_.post(
      [worker = worker_, step = std::move(each_round)]() mutable { worker->run(std::move(step)); });
}

std::any UcxLink::import_keys(std::string_view keys, uint64_t size) {
  return UcxGrantKeys(decode<UcxKeys>(keys), size);
}

void UcxLink::prepare(Batch& batch) {
  batch.hold = register_local(batch, context_.registrations());
}

void UcxLink::wake(WakeScope /*scope*/) { wakeup_.request<&UcxLink::pump>(loop_, *this); }

bool UcxLink::busy() const { return std::ranges::any_of(endpoints_, &UcxEndpoint::busy); }

bool UcxLink::reap_and_post() {
  bool has_posted = false;
  for (UcxEndpoint& endpoint : endpoints_) {
    if (failed_) return false;
    if (endpoint.reap(*setup_.backlog)) stalls_.progress();
    has_posted |= endpoint.post_slices(*setup_.backlog, context_.counters());
    if (!endpoint.failure().ok()) fail(endpoint.failure());
  }
  if (busy()) stalls_.watch(shared_from_this());
  return has_posted;
}

void UcxLink::fail(const Status& why) {
  if (std::exchange(failed_, true)) return;
  TOWLINE_DEBUG("link to ", setup_.peer, ": an endpoint failed: ", why.message());
  stalls_.after_grace([self = shared_from_this(), why] { self->setup_.on_failure(why); });
}

void UcxLink::close() {
  loop_.post([self = shared_from_this()] { self->shut(); });
}

void UcxLink::shut() {
  failed_ = true;
  stalls_.cancel();
  if (worker_->handle() == nullptr) return;
  std::pmr::vector<Slice> unfinished(reserve());
  for (UcxEndpoint& endpoint : endpoints_) endpoint.close(unfinished);
  worker_->destroy();
  for (Slice& slice : unfinished) setup_.backlog->drop(std::move(slice));
}

}  // namespace towline::ucx
