#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <array>
#include <utility>

#include <towline/engine/vae/fingerprint.hpp>
#include <towline/storage/memory/checksum.hpp>

namespace towline::vae {
namespace {

constexpr int64_t kWordBytes = 8;

/// Lays 64-bit words out as a table, and takes the sum of each row and of each column. A change
/// goes unseen only if it cancels out in all of its rows and in all of its columns.
class SumTable {
 public:
  explicit SumTable(Checksum& checksum) : checksum_(checksum) {}

  void add(const at::Tensor& words) {
    if (words.device() != device_) finish();
    device_ = words.device();
    // A CPU takes as many rows at a time as stay in its cache, and a GPU enough to need few
    // launches.
    const int64_t most = kWidth * (device_.is_cpu() ? 64 : 4096);
    for (int64_t done = 0; done < words.numel();) {
      const int64_t count = std::min(words.numel() - done, most - pending_words_);
      pending_.push_back(count == words.numel() ? words : words.narrow(0, done, count));
      pending_words_ += count;
      done += count;
      if (pending_words_ == most) sum_pending();
    }
  }

  /// Adds the sums so far to the checksum, and starts a new table.
  void finish() {
    sum_pending();
    if (row_sums_.empty()) return;
    row_sums_.push_back(std::exchange(column_sums_, {}));
    const at::Tensor sums = at::cat(std::exchange(row_sums_, {})).cpu();
    checksum_.add({static_cast<const std::byte*>(sums.const_data_ptr()), sums.nbytes()});
  }

 private:
  /// The width is a prime, so that no tensor's own rows line up with the table's.
  static constexpr int64_t kWidth = 2039;

  void sum_pending() {
    if (pending_.empty()) return;
    if (const int64_t last = pending_words_ % kWidth; last != 0) {
      pending_.push_back(at::zeros({kWidth - last}, pending_.front().options()));
    }
    const at::Tensor table =
        (pending_.size() == 1 ? pending_.front() : at::cat(pending_)).view({-1, kWidth});
    row_sums_.push_back(table.sum(1));
    column_sums_ = column_sums_.defined() ? column_sums_.add_(table.sum(0)) : table.sum(0);
    pending_.clear();
    pending_words_ = 0;
  }

  Checksum& checksum_;
  at::Device device_ = at::kCPU;
  std::vector<at::Tensor> pending_;
  int64_t pending_words_ = 0;
  std::vector<at::Tensor> row_sums_;
  at::Tensor column_sums_;
};

bool has_readable_values(const at::Tensor& tensor) {
  return !tensor.is_meta() && !tensor.key_set().has(c10::DispatchKey::Python) && tensor.numel() > 0;
}

/// Returns the same values with no gaps, in the order that they have in memory.
at::Tensor as_dense(const at::Tensor& tensor) {
  if (tensor.layout() != at::kStrided) return tensor.to_dense();
  if (tensor.is_quantized()) return tensor.dequantize();
  if (tensor.is_conj() || tensor.is_neg()) return as_dense(tensor.resolve_conj().resolve_neg());
  return tensor.is_non_overlapping_and_dense() ? tensor : tensor.contiguous();
}

/// Returns the bytes of a dense tensor as 64-bit words, with zeros to fill the last word.
at::Tensor words_of(const at::Tensor& dense) {
  const at::Tensor bytes = dense.as_strided({dense.numel()}, {1}).view(at::kByte);
  const int64_t over = bytes.numel() % kWordBytes;
  if (over != 0) return at::constant_pad_nd(bytes, {0, kWordBytes - over}).view(at::kLong);
  const bool is_aligned = bytes.storage_offset() % kWordBytes == 0 &&
                          reinterpret_cast<uintptr_t>(bytes.const_data_ptr()) % kWordBytes == 0;
  return (is_aligned ? bytes : bytes.clone()).view(at::kLong);
}

/// Host memory is quicker to hash than to sum, but only the sums are the same on every device.
enum class OnHost : uint8_t { kHash, kSum };

uint64_t fingerprint_with(OnHost on_host, std::span<const at::Tensor> tensors) {
  const at::AutoDispatchBelowADInplaceOrView without_autograd;
  Checksum checksum;
  SumTable table(checksum);
  for (const at::Tensor& tensor : tensors) {
    const std::array<int64_t, 2> kind{static_cast<int64_t>(tensor.scalar_type()), tensor.dim()};
    checksum.add(std::as_bytes(std::span(kind)));
    checksum.add(std::as_bytes(std::span(tensor.sizes().data(), tensor.sizes().size())));
    if (!has_readable_values(tensor)) continue;
    const at::Tensor dense = as_dense(tensor);
    if (!dense.is_contiguous()) {
      checksum.add(std::as_bytes(std::span(dense.strides().data(), dense.strides().size())));
    }
    if (dense.is_cpu() && on_host == OnHost::kHash) {
      checksum.add({static_cast<const std::byte*>(dense.const_data_ptr()), dense.nbytes()});
    } else {
      table.add(words_of(dense));
    }
  }
  table.finish();
  return checksum.value();
}

}  // namespace

uint64_t fingerprint(const std::vector<at::Tensor>& tensors) {
  return fingerprint_with(OnHost::kHash, tensors);
}

std::vector<uint64_t> fingerprint_values(const std::vector<at::Tensor>& tensors) {
  const at::NoGradGuard no_grad;
  std::vector<uint64_t> checksums;
  checksums.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) {
    const at::Tensor plain = has_readable_values(tensor) ? as_dense(tensor).contiguous() : tensor;
    checksums.push_back(fingerprint_with(OnHost::kSum, {&plain, 1}));
  }
  return checksums;
}

}  // namespace towline::vae
