#pragma once

#include <map>
#include <mutex>

#include <towline/common/error.hpp>
#include <towline/storage/memory/device.hpp>
#include <towline/storage/memory/memory.hpp>

namespace towline {

/// A grant on a GPU of this host, as another process maps it. Any thread may use it.
///
/// The mapping is only read. It cannot be taken back from a frozen process, so a write through it
/// could land after a revoke; a read is simply not counted unless the grant is lent afterwards.
class SharedBuffers {
 public:
  /// At the owner. Empty unless all of `memory` can be shared.
  static std::string describe(const Memory& memory);

  /// Throws FormatError unless the description covers `size` bytes.
  SharedBuffers(std::string_view described, uint64_t size);

  /// The grant as that device sees it, or throws the reason why it cannot. Each device tries once.
  Memory map(Device& device);
  bool is_mapped();
  void unmap();

 private:
  struct Buffer {
    std::string handle;
    uint64_t size;
  };

  struct Part {
    uint64_t buffer;
    Region offsets;
  };

  Memory open(Device& device) const;

  std::vector<Buffer> buffers_;
  /// End to end, they are the grant.
  std::vector<Part> parts_;
  std::mutex mutex_;
  std::map<Device*, std::pair<Status, Memory>> mapped_;
};

}  // namespace towline
