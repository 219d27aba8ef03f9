#pragma once

#include <array>

#include <towline/transport/backend/remote_keys.hpp>
#include <towline/transport/backends/verbs/device.hpp>

namespace towline::verbs {

/// Builds the list of work requests for one doorbell. Pieces that follow each other at the target
/// share a request, as entries of its gather list. Each port has one, which its `SendQueue`s use in
/// turn on the posting thread.
class WorkChain {
 public:
  static constexpr size_t kMaxRequests = 65;

  explicit WorkChain(const VerbsDevice& device)
      : max_segments_(static_cast<int>(device.max_segments())), max_message_(device.max_message()) {
    for (size_t index = 0; index < kMaxRequests; ++index) {
      requests_[index].next = requests_.data() + index + 1;
      requests_[index].sg_list = segments_[index].data();
    }
  }
  WorkChain(const WorkChain&) = delete;
  WorkChain& operator=(const WorkChain&) = delete;

  /// Starts an empty chain, whose completions will carry `id`.
  void begin(uint64_t id) {
    if (last_ != nullptr) {
      last_->next = last_ + 1;
      last_->send_flags = 0;
    }
    id_ = id;
    size_ = 0;
    last_ = nullptr;
  }

  size_t size() const { return size_; }
  uint64_t max_message() const { return max_message_; }

  /// Adds at most `max_message` bytes. All the pieces of a chain have the same opcode.
  void add_piece(ibv_wr_opcode opcode, ibv_sge local, KeyWindow remote) {
    if (last_ != nullptr && remote.address == remote_end_ && remote.key == last_->wr.rdma.rkey &&
        last_->num_sge < max_segments_ &&
        remote_end_ - last_->wr.rdma.remote_addr + local.length <= max_message_) {
      last_->sg_list[last_->num_sge++] = local;
    } else {
      add_request(opcode, local, remote);
    }
    remote_end_ = remote.address + local.length;
  }

  /// Adds a request of its own.
  ibv_send_wr& add_request(ibv_wr_opcode opcode, ibv_sge local, KeyWindow remote) {
    last_ = &requests_[size_++];
    last_->wr_id = id_;
    last_->sg_list[0] = local;
    last_->num_sge = 1;
    last_->opcode = opcode;
    last_->wr.rdma.remote_addr = remote.address;
    last_->wr.rdma.rkey = static_cast<uint32_t>(remote.key);
    return *last_;
  }

  /// Asks for a completion on the last request, and returns the first. The chain must not be empty.
  ibv_send_wr* finish() {
    last_->next = nullptr;
    last_->send_flags = IBV_SEND_SIGNALED;
    return requests_.data();
  }

 private:
  const int max_segments_;
  const uint64_t max_message_;
  uint64_t id_ = 0;
  size_t size_ = 0;
  ibv_send_wr* last_ = nullptr;
  /// The address at which the last piece ended at the target.
  uint64_t remote_end_ = 0;
  std::array<ibv_send_wr, kMaxRequests> requests_{};
  std::array<std::array<ibv_sge, VerbsDevice::kMaxSegments>, kMaxRequests> segments_{};
};

}  // namespace towline::verbs
