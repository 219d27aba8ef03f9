#pragma once

#include <towline/common/descriptor.hpp>
#include <towline/transport/backend/backend.hpp>
#include <towline/transport/backends/shm/wire.hpp>

namespace towline::shm {

/// The keys without a label. The hold is the files' descriptor numbers. A descriptor gives all of
/// its file, so a file is left out unless all of it is granted.
ExportedKeys export_grant(const GrantedMemory& granted);

/// Sends the files of an export that is about to be lent, if the socket has room, and labels it.
void send_files(const Descriptor& socket, uint64_t label, ExportedKeys& exported);

/// Where a grant's bytes lie: at the owner, and here for those that could be mapped. Constant.
class GrantView {
 public:
  struct SourceRange {
    Region at_target;
    const std::byte* mapped;  ///< Or null.
  };

  /// Takes the files from `socket`. One that is missing or cannot be mapped is done without.
  GrantView(ShmKeys keys, uint64_t size, const Descriptor& socket);

  /// From `offset` to the end of its window.
  SourceRange at(uint64_t offset) const;

  /// A copy-on-write mapping of a grant that is one whole file. Throws for any other.
  std::shared_ptr<Allocation> map_privately() const;

 private:
  struct SharedFile {
    Region at_target;
    std::shared_ptr<const std::byte> mapping;
  };

  RemoteKeys windows_;
  std::vector<SharedFile> files_;
  /// Null unless the grant is the whole of it, and there are descriptors to spare.
  std::shared_ptr<const Descriptor> sole_file_;
};

}  // namespace towline::shm
