#pragma once

#include <towline/transport/backends/ucx/endpoint.hpp>
#include <towline/transport/io/stall_watch.hpp>
#include <towline/transport/io/wakeup.hpp>

namespace towline::ucx {

/// The initiator's link over UCX. It is a worker with two endpoints to one peer, one for urgent
/// slices and one for bulk. `Route` calls it from any thread. Once it has connected, its state
/// belongs to the backend's loop.
class UcxLink final : public Link, public std::enable_shared_from_this<UcxLink> {
 public:
  UcxLink(Loop& loop, UcxContext& context, LinkSetup setup);

  /// Blocks until both endpoints have read a byte, or throws the reason.
  void connect();

  std::string describe() const override { return context_.describe(); }
  bool registers_memory() const override { return true; }
  std::any import_keys(std::string_view keys, uint64_t size) override;
  void prepare(Batch& batch) override;
  void wake(WakeScope scope) override;
  void close() override;

 private:
  friend StallWatch;

  bool busy() const;
  void pump() { worker_->pump(); }
  bool reap_and_post();
  void fail(const Status& why);
  void shut();

  Loop& loop_;
  UcxContext& context_;
  const LinkSetup setup_;
  Wakeup wakeup_;

  std::shared_ptr<UcxWorker> worker_;
  std::deque<UcxEndpoint> endpoints_;
  StallWatch stalls_;
  bool failed_ = false;
};

}  // namespace towline::ucx
