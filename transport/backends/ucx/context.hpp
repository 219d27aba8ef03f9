#pragma once

#include <towline/storage/memory/registration_cache.hpp>
#include <towline/transport/backend/backend.hpp>
#include <towline/transport/backends/ucx/library.hpp>

namespace towline::ucx {

/// The object that the handle of a `UcxContext`'s registration points to.
struct UcxMapping {
  ucp_mem_h memory = nullptr;
  /// The key for peers to unpack. It is empty for local access.
  std::string packed_key;
};

inline const UcxMapping& mapping_of(const Registration& registration) {
  return *static_cast<const UcxMapping*>(registration.handle.get());
}

/// A UCP context on the chosen devices, and the memory that is registered with it. The backend
/// `ucx` has one, which all its links and workers share. Any thread may use it.
class UcxContext {
 public:
  UcxContext(const AgentOptions& options, Counters& counters);

  const std::shared_ptr<ucp_context>& handle() const { return handle_; }
  const AgentOptions& options() const { return options_; }
  Counters& counters() const { return counters_; }
  RegistrationCache& registrations() { return registrations_; }
  /// Returns the most bytes that one put or get may carry.
  uint64_t max_message() const { return max_message_; }
  /// Returns a description such as "UCX 1.13.1, rc on mlx5_0:1".
  const std::string& describe() const { return description_; }

  /// Implements `Backend::reach`.
  std::string probe_gpudirect(Device& gpu) const;

 private:
  std::shared_ptr<void> map(Region region, Access access, Device* gpu) const;

  const AgentOptions& options_;
  Counters& counters_;
  std::string description_;
  bool rdma_ = false;
  /// Registrations and workers share the context, since they can outlive this object.
  std::shared_ptr<ucp_context> handle_;
  uint64_t max_message_;
  RegistrationCache registrations_;
};

}  // namespace towline::ucx
