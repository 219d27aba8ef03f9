#pragma once

#include <towline/storage/cuda/gpu.hpp>

namespace towline::cuda {

class GpuStream final : public Stream {
 public:
  /// `owned` destroys the handle, unless that is the caller's.
  GpuStream(Gpu& gpu, CUstream handle, std::shared_ptr<void> owned = nullptr)
      : gpu_(gpu), handle_(handle), owned_(std::move(owned)) {}

  Device& device() const override { return gpu_; }
  void* handle() const override { return handle_; }

  void copy(std::span<const Run> runs) override;
  std::shared_ptr<const Mark> mark() override;
  void wait(const Mark& mark) override;
  void drain() noexcept override;

 private:
  /// What is captured does not run, so nothing outside the graph could be ordered by it.
  void refuse_capture() const;

  Gpu& gpu_;
  CUstream handle_;
  std::shared_ptr<void> owned_;
};

}  // namespace towline::cuda
