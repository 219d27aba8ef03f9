#pragma once

#include <towline/transport/backends/socket/direct_copier.hpp>
#include <towline/transport/backends/socket/io_list.hpp>
#include <towline/transport/backends/socket/lanes.hpp>
#include <towline/transport/backends/socket/wire.hpp>

namespace towline::sockets {

/// The owner's end of one stream: it plays the NIC, and checks each slice against the peer's loans.
/// Its state belongs to its lane's thread; any thread may call it.
class Responder : public std::enable_shared_from_this<Responder> {
 public:
  /// `shortcut` is null between hosts.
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
  /// Sets up the step that follows a finished one.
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
  /// Those of the grant, then a fetch's sources.
  std::vector<Region> regions_;
  Acknowledgement answer_ = Acknowledgement::kDone;
  /// Held for as long as `io_` points into its memory.
  std::shared_ptr<const TargetLease> lease_;
};

}  // namespace towline::sockets
