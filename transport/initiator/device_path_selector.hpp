#pragma once

#include <mutex>

#include <towline/transport/backend/job.hpp>

namespace towline {

class Connection;

/// Chooses how one connection's batches reach the memory of devices. Any thread may use it.
class DevicePathSelector {
 public:
  /// `connection` owns this.
  explicit DevicePathSelector(Connection& connection) : connection_(connection) {}

  /// Picks the most direct passage that works, and prepares the link for it. May block.
  void choose(Batch& batch, const Lease& lease, bool nic_is_up = true);
  /// The last choice, as an addition to the route's description.
  std::string describe() const;

 private:
  void record_choice(std::string_view transfers, const std::string& choice, bool is_slow_path);

  Connection& connection_;
  mutable std::mutex mutex_;
  bool has_warned_ = false;
  std::string last_choice_;
};

}  // namespace towline
