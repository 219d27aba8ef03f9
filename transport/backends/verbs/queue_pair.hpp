#pragma once

#include <towline/common/descriptor.hpp>
#include <towline/common/error.hpp>
#include <towline/transport/backends/verbs/device.hpp>
#include <towline/transport/backends/verbs/wire.hpp>

namespace towline::verbs {

enum class QueuePairRole : uint8_t {
  kInitiator,  ///< Posts reads and writes, and accepts none.
  kTarget,     ///< Accepts them, and posts none.
};

/// A reliable-connected queue pair and its completion queue. One thread at a time.
/// Once it is destroyed, the NIC touches no memory on its behalf.
class QueuePair {
 public:
  QueuePair(std::shared_ptr<VerbsDevice> device, QueuePairRole role);

  VerbsDevice& device() const { return *device_; }
  /// How many work requests may be posted and not yet known to be complete.
  size_t depth() const { return depth_; }

  /// What the other side passes to `connect`.
  QueuePairAddress address() const;
  /// A request fails after about `patience` without an acknowledgement, or sooner.
  void connect(const QueuePairAddress& remote, Duration ack_timeout);

  /// After a failure, some of the chain may be posted: the pair is then good only for destroying.
  Status post(ibv_send_wr* chain);
  /// Counts the signalled requests that have completed. The error is a ConnectionError, or an
  /// AccessError when the other side refused a request.
  Status poll(size_t& completed);

  /// A descriptor that turns readable on the first completion after `rearm`.
  Descriptor completion_descriptor() const;
  /// Poll afterwards, for the completions that came before it. A new pair is armed.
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
