#pragma once

#include <towline/storage/memory/device.hpp>
#include <towline/storage/memory/registration_cache.hpp>
#include <towline/transport/backend/counters.hpp>
#include <towline/transport/backends/verbs/gid.hpp>
#include <towline/transport/backends/verbs/library.hpp>
#include <towline/transport/options.hpp>

namespace towline::verbs {

/// One active port of one NIC, and the memory that is registered with it. The backend opens one for
/// each rail, and its links and target endpoints share them. Any thread may use it.
class VerbsDevice {
 public:
  VerbsDevice(std::shared_ptr<ibv_context> context, uint8_t port_number,
              const AgentOptions& options, Counters& counters);

  const std::string& name() const { return name_; }
  /// Queries the port's state afresh, since links come and go.
  bool is_active() const;
  ibv_context* context() const { return domain_->context; }
  ibv_pd* domain() const { return domain_.get(); }
  uint8_t port_number() const { return port_number_; }
  const ibv_device_attr& limits() const { return limits_; }
  const ibv_port_attr& port() const { return port_; }
  const Gid& gid() const { return gid_; }
  /// Returns the most bytes that one work request may carry.
  uint64_t max_message() const { return max_message_; }
  RegistrationCache& registrations() { return *registrations_; }

  /// Registers a sample of the GPU's memory, and returns the means: "dma-buf" or "peer memory".
  /// Throws if neither works.
  std::string probe_gpudirect(Device& gpu) const;

  /// Returns a description such as "mlx5_0 port 1, GID 3 (RoCE v2, 10.0.0.1)".
  std::string describe() const;

  /// Throws a ResourceError that says why `action` failed on this device. `reason` is an `errno`
  /// value.
  [[noreturn]] void fail(std::string_view action, int reason) const;

 private:
  std::shared_ptr<void> register_region(Region region, Access access) const;
  /// Returns null if the GPU, the kernel or the NIC has no dma-buf support.
  std::shared_ptr<void> register_dma_buf(Device& gpu, Region region, Access access) const;
  std::shared_ptr<void> own(ibv_mr* registered) const;

  std::string name_;
  /// The protection domain keeps its context open. Registrations share it, since they can outlive
  /// the device.
  std::shared_ptr<ibv_pd> domain_;
  uint8_t port_number_ = 0;
  ibv_device_attr limits_{};
  ibv_port_attr port_{};
  Gid gid_;
  uint64_t max_message_ = 0;
  std::unique_ptr<RegistrationCache> registrations_;
};

bool is_port_active(ibv_context* context, uint8_t port_number);
std::vector<Gid> read_gids(ibv_context* context, uint8_t port_number, const ibv_port_attr& port);

/// Returns the memory region behind one of a `VerbsDevice`'s registrations.
inline const ibv_mr& memory_region(const Registration& registration) {
  return *static_cast<const ibv_mr*>(registration.handle.get());
}

}  // namespace towline::verbs
