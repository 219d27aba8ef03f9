#pragma once

#include <towline/storage/memory/registration_cache.hpp>
#include <towline/transport/backend/backend.hpp>
#include <towline/transport/backends/ucx/library.hpp>

namespace towline::ucx {

/// What the handle of one of a Context's registrations points to.
struct UcxMapping {
  ucp_mem_h memory = nullptr;
  /// For peers to unpack. Empty for local access.
  std::string packed_key;
};

inline const UcxMapping& mapping_of(const Registration& registration) {
  return *static_cast<const UcxMapping*>(registration.handle.get());
}

/// UCX on the chosen devices, and the memory registered with it. Any thread may use it.
class UcxContext {
 public:
  UcxContext(const AgentOptions& options, Counters& counters);

  const std::shared_ptr<ucp_context>& handle() const { return handle_; }
  const AgentOptions& options() const { return options_; }
  Counters& counters() const { return counters_; }
  RegistrationCache& registrations() { return registrations_; }
  /// The most bytes in one put or get.
  uint64_t max_message() const { return max_message_; }
  /// "UCX 1.13.1, rc on mlx5_0:1".
  const std::string& describe() const { return description_; }

  /// See `Backend::reach`.
  std::string probe_gpudirect(Device& gpu) const;

 private:
  std::shared_ptr<void> map(Region region, Access access, Device* gpu) const;

  const AgentOptions& options_;
  Counters& counters_;
  std::string description_;
  bool rdma_ = false;
  /// Registrations and workers share it, since they can outlive this.
  std::shared_ptr<ucp_context> handle_;
  uint64_t max_message_;
  RegistrationCache registrations_;
};

}  // namespace towline::ucx
