#pragma once

#include <towline/common/descriptor.hpp>
#include <towline/transport/backend/backend.hpp>
#include <towline/transport/backends/shm/wire.hpp>

namespace towline::shm {

/// Exports a grant. The result's `keys` are the encoded `ShmKeys`, to which `send_files` later adds
/// their `label`. Its `hold` lists the descriptors of the shared-memory files that hold the grant.
/// A descriptor gives access to its whole file, so a file is left out unless all of it is granted.
/// `ShmBackend::export_memory` calls this on a worker.
ExportedKeys export_grant(const GrantedMemory& granted);

/// Sends an export's files ahead of its keys, if the socket has room, and adds `label` to the keys.
/// `ShmTargetEndpoint::announce` calls this on the control thread.
void send_files(const Descriptor& socket, uint64_t label, ExportedKeys& exported);

/// Says where a grant's bytes lie at the target, and where they are mapped in this process, if they
/// are. `ShmLink` makes one for each lease, on the control thread, and `PeerProcess` reads through
/// it on the lanes. It is immutable.
class GrantView {
 public:
  struct SourceRange {
    Region at_target;
    const std::byte* mapped;  ///< This is null if the bytes are not mapped here.
  };

  /// Receives the grant's files from `socket`, and maps them. If a file is missing or cannot be
  /// mapped, its bytes are copied another way.
  GrantView(ShmKeys keys, uint64_t size, const Descriptor& socket);

  /// Returns the range from `offset` to the end of its window.
  SourceRange at(uint64_t offset) const;

  /// Returns a copy-on-write mapping of a grant that is one whole file. Throws for any other grant.
  /// `ShmLink::map` calls it for `Peer::map`, on the user's thread or on a worker.
  std::shared_ptr<Allocation> map_privately() const;

  /// Returns the read-only mapping of a grant that is one whole file, and otherwise null.
  std::shared_ptr<Allocation> whole_mapping() const;

 private:
  struct SharedFile {
    Region at_target;
    std::shared_ptr<const std::byte> mapping;
  };

  RemoteKeys windows_;
  std::vector<SharedFile> files_;
  /// The file for `map_privately`. It is null unless the grant is that whole file, and there are
  /// descriptors to spare.
  std::shared_ptr<const Descriptor> sole_file_;
};

}  // namespace towline::shm
