#pragma once

#include <towline/transport/backends/ucx/endpoint.hpp>
#include <towline/transport/io/stall_watch.hpp>
#include <towline/transport/io/wakeup.hpp>

namespace towline::ucx {

/// A worker with two endpoints to one peer: an express one, and one for bulk. Once connected, its
/// state belongs to the loop's thread; any thread may call it.
class UcxLink final : public Link, public std::enable_shared_from_this<UcxLink> {
 public:
  UcxLink(Loop& loop, Context& context, const AgentOptions& options, Counters& counters,
          LinkSetup setup);

  /// Blocks until both endpoints have read a byte, or throws the reason.
  void connect();

  std::string describe() const override { return context_.describe(); }
  bool registers_memory() const override { return true; }
  std::any import_keys(std::string_view keys, uint64_t size) override;
  void prepare(Batch& batch) override;
  void wake(WakeScope demand) override;
  void close() override;

 private:
  friend StallWatch;

  bool busy() const;
  void pump() { worker_->pump(); }
  bool step();
  void fail(const Status& why);
  void shut();

  Loop& loop_;
  Context& context_;
  const AgentOptions& options_;
  Counters& counters_;
  const LinkSetup setup_;
  Wakeup wakeup_;

  std::shared_ptr<Worker> worker_;
  std::deque<Endpoint> endpoints_;
  StallWatch stalls_;
  bool failed_ = false;
};

}  // namespace towline::ucx
