#pragma once

#include <mutex>

#include <towline/transport/backend/job.hpp>
#include <towline/transport/initiator/shown_buffers.hpp>

namespace towline {

class Connection;

/// Chooses how one connection's batches reach device memory: through a mapping, by GPUDirect or
/// through pinned rings. TransferSpec calls it while it plans, on the user's thread or on a worker.
/// Pipeline calls it on a worker when the first choice has failed. Any thread may use it.
class DevicePathSelector {
 public:
  /// `connection` owns the selector.
  explicit DevicePathSelector(Connection& connection)
      : connection_(connection), shown_(connection) {}

  /// Gives the batch the most direct path that works, and prepares the link for it. It may block.
  /// With a `detour`, which is the reason why a direct path has failed, it chooses the rings.
  void choose(Batch& batch, const Lease& lease, const std::string& detour = {});

  /// Returns the last choice, as text to append to the route's description.
  std::string describe() const;

 private:
  /// Gives the batch a path on which a GPU copies from a mapping, and returns true, if it can have
  /// one. Throws the reason if such a path suits the batch but does not work.
  bool choose_mapping(const Batch& batch, const Lease& lease, DevicePath& path);

  void record_choice(std::string_view transfers, const std::string& choice, bool is_slow_path);

  Connection& connection_;
  ShownBuffers shown_;
  mutable std::mutex mutex_;
  bool has_warned_ = false;
  std::string last_choice_;
};

}  // namespace towline
