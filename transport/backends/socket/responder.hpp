#pragma once

#include <towline/transport/backends/socket/direct_copier.hpp>
#include <towline/transport/backends/socket/io_list.hpp>
#include <towline/transport/backends/socket/lanes.hpp>
#include <towline/transport/backends/socket/wire.hpp>

namespace towline::sockets {

/// The target's end of one stream. It does in software what a NIC does for RDMA: it checks each
/// request against the peer's leases, and moves the bytes. `StreamTargetEndpoint` starts and closes
/// it from any thread, and its state belongs to its lane's thread.
class Responder : public std::enable_shared_from_this<Responder> {
 public:
  /// `copier` is null for `tcp`.
  Responder(Lane& lane, Descriptor socket, TargetEndpointSetup setup,
            std::shared_ptr<DirectCopier> copier);

  void start();
  void close();

 private:
  enum class ResponderPhase : uint8_t { kHeader, kRegions, kData, kAcknowledge };

  void pump();
  Status take_turn();
  bool reads() const { return header_.opcode == kRead || header_.opcode == kSplicedRead; }
  bool writes() const { return header_.opcode == kWrite || header_.opcode == kFetch; }
  /// Sets up the phase that follows the one that has just finished.
  Status next_phase();
  Status expect_regions();
  Status list_data();
  Status fetch();
  void acknowledge(Acknowledgement answer);
  void shut();

  Lane& lane_;
  Watch socket_;
  TargetEndpointSetup setup_;
  std::shared_ptr<DirectCopier> copier_;

  ResponderPhase phase_ = ResponderPhase::kHeader;
  bool has_spliced_ = false;
  IoList io_;
  SliceHeader header_{};
  /// The request's regions of the grant, followed by the sources of a fetch.
  std::vector<Region> regions_;
  Acknowledgement answer_ = Acknowledgement::kDone;
  /// The lease is held for as long as `io_` points into its memory.
  std::shared_ptr<const TargetLease> lease_;
};

}  // namespace towline::sockets
