#pragma once

#include <map>
#include <memory>
#include <mutex>

#include <towline/storage/memory/memory.hpp>

namespace towline {

class Connection;

/// The GPU buffers that one target may have mapped to fetch writes from. CUDA forbids freeing a
/// buffer that another process has open, and its memory would stay in use meanwhile. So when such a
/// buffer's last user drops it, the target is asked to unmap it, and the free waits for the answer.
///
/// DevicePathSelector owns it, and adds buffers while a batch is planned. Any thread may use it.
class ShownBuffers {
 public:
  /// `connection` owns this object.
  explicit ShownBuffers(Connection& connection) : connection_(connection) {}

  /// Notes the buffers of `memory`, which must all be on devices that can share them.
  void add(const Memory& memory);

 private:
  class ShownBuffer;

  Connection& connection_;
  std::mutex mutex_;
  std::map<const Allocation*, std::shared_ptr<ShownBuffer>> by_owner_;
};

}  // namespace towline
