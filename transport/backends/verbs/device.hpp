#pragma once

#include <mutex>
#include <set>

#include <towline/storage/memory/device.hpp>
#include <towline/storage/memory/registration_cache.hpp>
#include <towline/transport/backend/counters.hpp>
#include <towline/transport/backends/verbs/port_state.hpp>

namespace towline::verbs {

/// One port of one NIC, which may be down, and the memory that is registered with it. The backend
/// opens them, and its rails and target endpoints share them. Any thread may use it.
class VerbsDevice {
 public:
  /// The longest gather list. On mlx5, a request with six entries still takes only 128 bytes.
  static constexpr int kMaxSegments = 6;

  /// `options` outlives the device's use.
  VerbsDevice(std::shared_ptr<ibv_context> context, uint8_t port_number,
              const AgentOptions& options, Counters& counters);

  const std::string& name() const { return name_; }
  ibv_context* context() const { return domain_->context; }
  ibv_pd* domain() const { return domain_.get(); }
  const ibv_device_attr& limits() const { return limits_; }
  /// Returns the most bytes that one work request may carry.
  uint64_t max_message() const { return max_message_; }
  /// Returns the most entries that one work request may gather or scatter.
  uint32_t max_segments() const;
  /// Returns the number of work requests that a queue pair may have outstanding.
  uint32_t queue_depth() const { return queue_depth_; }
  RegistrationCache& registrations() { return *registrations_; }

  /// Returns the port's state as of the last `refresh`.
  std::shared_ptr<const PortState> state() const;
  /// Reads the port's state again. `PortWatcher` calls this after each of the port's events.
  void refresh();
  /// Returns true if the port has worked at any time since it was opened.
  bool has_worked() const { return has_worked_; }

  /// Returns the completion queue of the target's queue pairs, which never get a completion.
  std::shared_ptr<ibv_cq> idle_completions();
  /// Returns a copy of one of the device's descriptors, for a `Watch` to own.
  Descriptor duplicate(int descriptor) const;

  /// Registers a sample of the GPU's memory, and returns the means: "dma-buf" or "peer memory".
  /// Throws if neither works, and `refuses` is then true.
  std::string probe_gpudirect(Device& gpu);
  bool refuses(const Device& gpu) const;

  /// Throws a ResourceError that says why `action` failed on this device. `reason` is an `errno`
  /// value.
  [[noreturn]] void fail(std::string_view action, int reason) const;

 private:
  std::shared_ptr<void> register_region(Region region, Access access) const;
  /// Returns null if the GPU, the kernel or the NIC has no dma-buf support.
  std::shared_ptr<void> register_dma_buf(Device& gpu, Region region, Access access) const;
  std::shared_ptr<void> own(ibv_mr* registered) const;

  std::string name_;
  const AgentOptions& options_;
  /// The protection domain keeps its context open. Registrations share it, since they can outlive
  /// the device.
  std::shared_ptr<ibv_pd> domain_;
  uint8_t port_number_ = 0;
  ibv_device_attr limits_{};
  uint64_t max_message_ = 0;
  uint32_t queue_depth_ = 0;
  std::unique_ptr<RegistrationCache> registrations_;
  std::atomic<bool> has_worked_ = false;

  mutable std::mutex mutex_;
  std::shared_ptr<const PortState> state_;
  std::shared_ptr<ibv_cq> idle_completions_;
  std::set<const Device*> refused_;
};

/// Returns the memory region behind one of a `VerbsDevice`'s registrations.
inline const ibv_mr& memory_region(const Registration& registration) {
  return *static_cast<const ibv_mr*>(registration.handle.get());
}

}  // namespace towline::verbs
