#pragma once

#include <deque>

#include <towline/storage/memory/device.hpp>
#include <towline/transport/backend/counters.hpp>
#include <towline/transport/backend/remote_keys.hpp>
#include <towline/transport/backends/libfabric/discovery.hpp>

namespace towline::libfabric {

/// The object that the handle of a `FabricDomain`'s registration points to.
struct FabricRegion {
  /// A registration can outlive the backend, so it keeps its domain open.
  std::shared_ptr<fid_domain> domain;
  FabricHandle<fid_mr> handle;
  /// A peer's requests name a byte by its distance from this address.
  uint64_t origin = 0;
};

inline const FabricRegion& region_of(const Registration& registration) {
  return *static_cast<const FabricRegion*>(registration.handle.get());
}

/// Registered bytes through which a small tensor is copied, which costs less than registering it.
struct CopyBlock {
  std::span<std::byte> bytes;
  void* descriptor = nullptr;
};

/// One open device, and the memory that is registered with it. The backend's links and target
/// endpoints share it. Any thread may use it, except where a method says otherwise.
class FabricDomain {
 public:
  /// `device` must outlive the domain.
  FabricDomain(const OfferedDevice& device, const AgentOptions& options, Counters& counters);

  const std::string& name() const { return device_.name; }
  fi_info& info() const { return *device_.info; }
  fid_fabric* fabric() const { return fabric_; }
  fid_domain* handle() const { return domain_.get(); }
  /// Returns the line rate in bytes per second, or 0 if the provider does not tell.
  uint64_t rate() const;
  /// Returns the most bytes that one request may carry.
  uint64_t max_message() const { return max_message_; }
  RegistrationCache& registrations() { return registrations_; }
  /// Returns the byte that peers read to probe the path.
  KeyWindow sample() const;

  /// Lists the windows by which a peer reaches the registered parts of `memory`.
  static KeyWindows windows_of(const Memory& memory, const RegisteredMemory& registered);

  /// Registers a sample of the GPU's memory, and returns the means: "dma-buf" or "peer memory".
  /// Throws if neither works.
  std::string probe_gpudirect(Device& gpu) const;

  /// Only the backend's loop may call these two. The pool grows to the most blocks that were ever
  /// in use at once, and `take_block` throws if it cannot.
  CopyBlock take_block();
  void give_back(const CopyBlock& block) { free_blocks_.push_back(block); }

  /// Throws "cannot <action> on <name>: <reason>" if libfabric's `result` is an error.
  void check(ssize_t result, std::string_view action) const;

 private:
  /// Registers `region`, by `dma_buf` if that is not null.
  std::shared_ptr<FabricRegion> register_region(Region region, Access access, Device* gpu,
                                                const DmaBufRange* dma_buf = nullptr) const;
  /// Returns null if the GPU, the kernel or libfabric has no dma-buf support.
  std::shared_ptr<FabricRegion> register_dma_buf(Region region, Access access, Device& gpu) const;

  const OfferedDevice& device_;
  /// The domain keeps its fabric open.
  fid_fabric* fabric_ = nullptr;
  std::shared_ptr<fid_domain> domain_;
  uint64_t max_message_;
  RegistrationCache registrations_;
  const std::shared_ptr<Allocation> sample_ = Allocation::create(1);
  std::shared_ptr<FabricRegion> sample_region_;

  struct CopySlab {
    std::shared_ptr<Allocation> memory;
    std::shared_ptr<FabricRegion> region;
  };
  std::deque<CopySlab> slabs_;
  std::vector<CopyBlock> free_blocks_;
};

}  // namespace towline::libfabric
