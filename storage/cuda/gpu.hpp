#pragma once

#include <atomic>

#include <towline/storage/cuda/adopted_buffers.hpp>
#include <towline/storage/cuda/cuda.hpp>
#include <towline/storage/cuda/kernel_launcher.hpp>

namespace towline::cuda {

/// Implements Device for one CUDA GPU. `cuda::device` makes one for each ordinal and never destroys
/// it, and other layers see only the Device. Any thread may use it.
class Gpu final : public Device {
 public:
  static inline std::atomic<const Framework*> framework = nullptr;

  explicit Gpu(int ordinal);

  const PrimaryContext& context() const { return context_; }
  AdoptedBuffers& buffers() { return buffers_; }
  KernelLauncher& launcher() { return launcher_; }

  std::string name() const override { return text("cuda:", ordinal()); }
  int ordinal() const override { return context_.ordinal(); }
  std::string bus_id() const override;

  std::shared_ptr<Allocation> allocate(uint64_t size) override;
  std::shared_ptr<Allocation> allocate_scratch(uint64_t size) override;
  std::shared_ptr<void> pin(Region region) override { return pin_with(region, 0); }
  std::shared_ptr<void> pin_read_only(Region region) override;
  bool reaches(Region region) override;

  std::shared_ptr<Stream> make_stream() override;
  std::shared_ptr<Stream> current_stream() override;
  std::shared_ptr<void> enter() override {
    return std::make_shared<PrimaryContext::Scope>(context_);
  }

  std::string share(const Allocation& allocation) override;
  std::shared_ptr<Allocation> open(std::string_view handle, uint64_t size) override;

  Descriptor offer_to_nic(Region region) override;
  void flush_nic_writes() override;

 private:
  std::shared_ptr<void> pin_with(Region region, unsigned flags);
  void clear(Region region, Stream& stream) const;

  const PrimaryContext context_;
  AdoptedBuffers buffers_;
  KernelLauncher launcher_;
  const bool must_flush_;
};

}  // namespace towline::cuda
