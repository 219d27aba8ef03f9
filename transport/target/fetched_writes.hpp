#pragma once

#include <map>
#include <mutex>

#include <towline/transport/control/requests.hpp>
#include <towline/transport/control/shared_buffers.hpp>
#include <towline/transport/io/loop.hpp>

namespace towline {

/// Maps the GPU buffers from which one initiator on this host writes, so that the target's own GPU
/// makes the copy. No peer then holds a mapping through which it could write after a revoke.
///
/// Mapping takes milliseconds, so a mapping is kept for the next write. It also keeps the
/// initiator's memory allocated, so it is dropped after a second or two without one.
///
/// Session owns it, and calls `map` and `unmap` on a worker. Its timer runs on the control thread.
class FetchedWrites : public std::enable_shared_from_this<FetchedWrites> {
 public:
  explicit FetchedWrites(Loop& control) : control_(control), timer_(control) {}

  /// Returns the memory that `buffers` describes, as `device` sees it. It may block, and throws if
  /// the device cannot map it.
  Memory map(std::string_view buffers, Device& device);

  /// Drops the mappings that include the buffer with this handle. They are unmapped in the
  /// background.
  void unmap(std::string_view handle);

  /// Drops the mappings and keeps no more. Session calls it on the control thread as it closes.
  void close();

 private:
  struct MappedSource {
    std::shared_ptr<SharedBuffers> buffers;
    bool is_recent = true;
  };

  void drop_idle();

  Loop& control_;
  Timer timer_;
  std::mutex mutex_;
  std::map<std::string, MappedSource, std::less<>> by_description_;
  bool is_closed_ = false;
};

}  // namespace towline
