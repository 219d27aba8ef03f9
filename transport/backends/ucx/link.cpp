#include <algorithm>

#include <towline/transport/backend/local_keys.hpp>
#include <towline/transport/backends/ucx/link.hpp>

namespace towline::ucx {

UcxLink::UcxLink(Loop& loop, Context& context, const AgentOptions& options, Counters& counters,
                 LinkSetup setup)
    : loop_(loop),
      context_(context),
      options_(options),
      counters_(counters),
      setup_(std::move(setup)),
      worker_(std::make_shared<Worker>(loop, context)),
      stalls_(loop, options.peer_timeout) {}

void UcxLink::connect() {
  const std::string answer = setup_.exchange({});
  const Status status = attempt([&] {
    Decoder in(answer);
    const std::string address(in.get_string());
    const GrantKeys sample(Decoder(in.get_string()), 1);
    for (const bool express : {true, false}) {
      Endpoint& endpoint =
          endpoints_.emplace_back(*worker_, address, context_.max_message(), express);
      endpoint.probe(sample);
      const auto answered = [&] {
        endpoint.reap(*setup_.backlog);
        endpoint.failure().check();
        return !endpoint.busy();
      };
      if (!worker_->progress_until(answered, options_.connect_timeout)) {
        throw ConnectionError("no answer within ", format_duration(options_.connect_timeout),
                              " over ", describe());
      }
    }
  });
  if (!status.ok()) shut();
  if (options_.nic.empty()) status.within("with no `nic`, ucx reaches only this host").check();
  status.check();
  // Made here, where a failed allocation fails the connect, and not in the task.
  std::function<bool()> each_round = [self = shared_from_this()] { return self->step(); };
  loop_.post(
      [worker = worker_, step = std::move(each_round)]() mutable { worker->run(std::move(step)); });
}

std::any UcxLink::import_keys(std::string_view keys, uint64_t size) {
  return GrantKeys(Decoder(keys), size);
}

void UcxLink::prepare(Batch& batch) {
  batch.hold = register_local(batch, context_.registrations());
}

void UcxLink::wake(WakeScope /*demand*/) { wakeup_.request<&UcxLink::pump>(loop_, *this); }

bool UcxLink::busy() const { return std::ranges::any_of(endpoints_, &Endpoint::busy); }

bool UcxLink::step() {
  bool fed = false;
  for (Endpoint& endpoint : endpoints_) {
    if (failed_) return false;
    if (endpoint.reap(*setup_.backlog)) stalls_.progress();
    fed |= endpoint.feed(*setup_.backlog, counters_);
    if (!endpoint.failure().ok()) fail(endpoint.failure());
  }
  if (busy()) stalls_.watch(shared_from_this());
  return fed;
}

void UcxLink::fail(const Status& why) {
  if (std::exchange(failed_, true)) return;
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
  for (Endpoint& endpoint : endpoints_) endpoint.close(unfinished);
  worker_->destroy();
  for (Slice& slice : unfinished) setup_.backlog->drop(std::move(slice));
}

}  // namespace towline::ucx
