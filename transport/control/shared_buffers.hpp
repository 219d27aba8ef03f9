#pragma once

#include <map>
#include <mutex>

#include <towline/common/codec.hpp>
#include <towline/storage/memory/device.hpp>
#include <towline/storage/memory/memory.hpp>

namespace towline {

/// One device allocation, with the CUDA IPC handle by which another process opens it.
struct SharedBuffer {
  std::string handle;
  uint64_t size = 0;
};

/// A range of offsets in one shared buffer, which is given by its index in the list.
struct SharedBufferPart {
  uint64_t buffer = 0;
  Region offsets;
};

/// The description of a mappable grant on the wire. The parts, laid end to end, are the grant.
struct SharedBufferList {
  Nested<Trailing<SharedBuffer>> buffers;
  Trailing<SharedBufferPart> parts;
};

/// A mapping of memory that is on a GPU of another process on this host: of a grant at the
/// initiator, or of a write's source at the target.
///
/// For a grant, the target's LeaseOffer calls `describe` on a worker, and Connection creates the
/// mapping on the control thread. DevicePathSelector maps it on the planning thread, and Pipeline
/// reads through it on the device thread. For a write, DevicePathSelector describes the memory, and
/// FetchedWrites maps it on a worker. Any thread may use it.
///
/// The mapping is only read. It cannot be taken back from a frozen process, so a write through it
/// could land after a revoke. A read counts only if the target confirms the lease afterwards.
class SharedBuffers {
 public:
  /// Returns an encoded SharedBufferList, or an empty string unless all of `memory` can be shared.
  static std::string describe(const Memory& memory);

  /// Throws FormatError unless the description covers `size` bytes.
  SharedBuffers(std::string_view described, uint64_t size);

  /// Returns the grant as `device` sees it, or throws the reason why the device cannot map it. Each
  /// device tries only once.
  Memory map(Device& device);
  bool is_mapped();
  void unmap();

 private:
  Memory open(Device& device) const;

  const SharedBufferList described_;
  std::mutex mutex_;
  std::map<Device*, std::pair<Status, Memory>> mapped_;
};

}  // namespace towline
