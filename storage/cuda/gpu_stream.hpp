#pragma once

#include <towline/storage/cuda/gpu.hpp>

namespace towline::cuda {

/// Implements Stream for a CUDA stream. Gpu and `cuda::stream` make these, and any thread may use
/// one. Large pieces go to the copy engines, and scattered ones to the KernelLauncher.
class GpuStream final : public Stream {
 public:
  /// `owned` destroys the handle when it is dropped. It is null if the handle belongs to the
  /// caller.
  GpuStream(Gpu& gpu, CUstream handle, std::shared_ptr<void> owned = nullptr)
      : gpu_(gpu), handle_(handle), owned_(std::move(owned)) {}

  Device& device() const override { return gpu_; }
  void* handle() const override { return handle_; }

  void copy(std::span<const Run> runs) override;
  void reduce(const ReducedTerms& terms) override { gpu_.launcher().reduce(terms, *this); }
  void compare(const ComparedArrays& arrays) override { gpu_.launcher().compare(arrays, *this); }
  void add(const AddedChanges& changes) override { gpu_.launcher().add(changes, *this); }
  std::shared_ptr<const Mark> mark() override;
  void wait(const Mark& mark) override;
  void follow(Stream& other) override;
  std::optional<uint64_t> capture() const override;
  void drain() noexcept override;

 private:
  /// Throws if the stream is capturing a CUDA graph. Captured work does not run, so it cannot order
  /// anything outside the graph.
  void refuse_capture() const;

  Gpu& gpu_;
  CUstream handle_;
  std::shared_ptr<void> owned_;
};

}  // namespace towline::cuda
