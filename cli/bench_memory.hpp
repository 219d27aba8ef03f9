#pragma once

#include <span>
#include <string>

#include <towline/common/units.hpp>
#include <towline/storage/layout/tensor_set.hpp>

namespace towline::cli {

/// Returns the GPUs that `--gpu` names: none, "all", or ordinals with commas.
std::vector<Device*> parse_gpus(const std::string& spelled);

/// The rows that `towline bench` moves, as one unnamed tensor. They lie in host memory, or in equal
/// parts on some GPUs. The main thread fills and checks them through a copy in host memory.
class BenchMemory {
 public:
  static constexpr int64_t kRowBytes = 4 * kKiB;
  static constexpr int64_t kRowWords = kRowBytes / sizeof(uint64_t);

  BenchMemory(int64_t rows, std::span<Device* const> gpus);

  const TensorSet& tensors() const { return tensors_; }
  /// Returns the copy in host memory, which is the rows themselves if they are on no GPU.
  std::span<uint64_t> words() const;
  /// These copy from `words` to the GPUs, and back.
  void upload() const;
  void download() const;

 private:
  TensorSet on_host_;
  TensorSet tensors_;
};

}  // namespace towline::cli
