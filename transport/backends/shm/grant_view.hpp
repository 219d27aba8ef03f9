#pragma once

#include <towline/common/codec.hpp>
#include <towline/common/descriptor.hpp>
#include <towline/transport/backend/backend.hpp>
#include <towline/transport/backend/remote_keys.hpp>

// A grant's keys on one host:
//
//   windows   as RemoteKeys has them; a key is 0, or 1 + the index of the file that holds the bytes
//   files     for each, the Region that the owner has it mapped at
//   label     of the parcel that holds the files; left out when none was sent

namespace towline::shm {

/// The keys without a label. The hold is the files' descriptor numbers. A descriptor gives all of
/// its file, so a file is left out unless all of it is granted.
ExportedKeys export_grant(const GrantedMemory& granted);

/// Sends the files of an export that is about to be lent, if the socket has room, and labels it.
void send_files(const Descriptor& socket, uint64_t label, ExportedKeys& lent);

/// Where a grant's bytes lie: at the owner, and here for those that could be mapped. Constant.
class GrantView {
 public:
  struct Place {
    Region at_owner;
    const std::byte* mapped;  ///< Or null.
  };

  /// Takes the files from `socket`. One that is missing or cannot be mapped is done without.
  GrantView(std::string_view keys, uint64_t size, const Descriptor& socket);

  /// From `offset` to the end of its window.
  Place at(uint64_t offset) const;

  /// A copy-on-write mapping of a grant that is one whole file. Throws for any other.
  std::shared_ptr<Allocation> map_privately() const;

 private:
  struct File {
    Region at_owner;
    std::shared_ptr<const std::byte> mapping;
  };

  GrantView(Decoder keys, uint64_t size, const Descriptor& socket);

  RemoteKeys windows_;
  std::vector<File> files_;
  /// Null unless the grant is the whole of it, and there are descriptors to spare.
  std::shared_ptr<const Descriptor> sole_file_;
};

}  // namespace towline::shm
