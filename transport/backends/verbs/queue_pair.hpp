#pragma once

#include <towline/common/descriptor.hpp>
#include <towline/common/error.hpp>
#include <towline/transport/backends/verbs/device.hpp>
#include <towline/transport/backends/verbs/wire.hpp>

namespace towline::verbs {

enum class QueuePairRole : uint8_t {
  kInitiator,  ///< The queue pair posts reads and writes, and accepts none.
  kTarget,     ///< The queue pair accepts reads and writes, and posts none.
};

/// A reliable-connected queue pair and its completion queue. Once it is destroyed, the NIC touches
/// no memory on its behalf.
///
/// One thread at a time may use it. `RailLink` connects an initiator's pair on the setup loop, and
/// then gives it to a `SendQueue` on the posting loop. A target's pair is connected on a worker.
class QueuePair {
 public:
  QueuePair(std::shared_ptr<VerbsDevice> device, QueuePairRole role);

  VerbsDevice& device() const { return *device_; }
  /// Returns the number of work requests that may be posted and not yet known to be complete.
  size_t depth() const { return depth_; }

  /// Returns the address that the other side passes to `connect`.
  QueuePairAddress address() const;
  /// Connects the pair. A request then fails after at most about `ack_timeout` without an
  /// acknowledgement.
  void connect(const QueuePairAddress& remote, Duration ack_timeout);

  /// Posts a chain of work requests. After a failure some of them may be posted, so the pair must
  /// be destroyed.
  Status post(ibv_send_wr* chain);
  /// Adds to `completed` the signalled requests that have completed. The error is a
  /// ConnectionError, or an AccessError if the other side refused a request.
  Status poll(size_t& completed);

  /// Returns a descriptor that turns readable on the first completion after `rearm`.
  Descriptor completion_descriptor() const;
  /// Asks for an event on the next completion. Poll afterwards, to find the completions that came
  /// earlier. A new pair is already armed.
  Status rearm();

 private:
  void modify(ibv_qp_attr& attributes, int mask, std::string_view action);

  std::shared_ptr<VerbsDevice> device_;
  size_t depth_;
  uint32_t first_psn_;
  VerbsHandle<ibv_comp_channel> channel_;
  VerbsHandle<ibv_cq> completions_;
  VerbsHandle<ibv_qp> pair_;
};

}  // namespace towline::verbs
