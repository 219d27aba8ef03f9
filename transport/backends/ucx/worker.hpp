#pragma once

#include <towline/transport/backends/ucx/context.hpp>
#include <towline/transport/io/loop.hpp>

namespace towline::ucx {

/// A UCP worker, which sleeps on a loop when it has nothing to do. Each link and each target
/// endpoint has its own, because destroying a worker is the only way to be sure that UCX has
/// stopped moving one peer's bytes. Until `run` it belongs to the thread that made it, and then to
/// the loop's thread.
class UcxWorker : public std::enable_shared_from_this<UcxWorker> {
 public:
  UcxWorker(Loop& loop, const UcxContext& context);

  ucp_worker_h handle() const { return worker_.get(); }
  /// Returns the address from which a peer makes an endpoint.
  const std::string& address() const { return address_; }

  /// Makes progress on this thread until `done` returns true. Returns false if `limit` passes
  /// first.
  bool progress_until(const std::function<bool()>& done, Duration limit);

  /// From now on, makes progress whenever there is any to make, and calls `each_round` after each
  /// round. `each_round` returns true if it gave UCX more to do.
  void run(std::function<bool()> each_round);
  /// Makes progress now.
  void pump();

  /// Destroys the worker, after which UCX touches no memory on its behalf. `each_round` must not
  /// call this.
  void destroy();

 private:
  Loop& loop_;
  std::shared_ptr<ucp_context> context_;
  UcxHandle<ucp_worker> worker_;
  std::string address_;
  std::optional<Watch> event_watch_;
  std::function<bool()> each_round_;
  bool yielded_ = false;
};

}  // namespace towline::ucx
