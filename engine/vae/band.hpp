#pragma once

#include <ATen/core/Tensor.h>

#include <array>

#include <towline/engine/vae/plan.hpp>
#include <towline/transport/group.hpp>

namespace towline::vae {

/// As PyTorch has them: for rows, then for columns. Padding is with zeros.
struct ConvOptions {
  std::array<int64_t, 2> stride = {1, 1};
  std::array<int64_t, 2> padding = {0, 0};
  std::array<int64_t, 2> dilation = {1, 1};
  int64_t groups = 1;
};

/// One rank's rows of a decode, and the operators that need other ranks' rows too. Each takes this
/// rank's part of its input, and returns this rank's part of what PyTorch's namesake makes of the
/// whole. Whatever works on each row alone, such as an activation or nearest upsampling, needs
/// none.
///
/// They are collectives of the group, and its rule on threads holds. They record no gradients.
/// Weights and biases are whole, and those that PyTorch can do without may be undefined.
class Band {
 public:
  /// `bands` has each rank's rows of the latent.
  Band(Group group, std::vector<Range> bands)
      : group_(std::move(group)), bands_(std::move(bands)) {}

  /// This rank's, in the latent.
  Range rows() const { return bands_[group_.rank()]; }

  /// Borders travel while the band is convolved. Throws InvalidArgumentError for a convolution that
  /// would change the number of rows.
  at::Tensor conv2d(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                    const ConvOptions& options) const;

  /// `input` is [batch, channels, ...], and is split in any of the further dimensions.
  at::Tensor group_norm(const at::Tensor& input, int64_t groups, const at::Tensor& weight,
                        const at::Tensor& bias, double eps) const;

  /// `scaled_dot_product_attention`, with no mask, of tensors whose positions are split.
  at::Tensor attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                       std::optional<double> scale = {}) const;

 private:
  /// Every rank's share of something that has grown with the rows, of which this rank has `mine`.
  std::vector<Range> shares(int64_t mine) const;
  at::Tensor gather_rows(const at::Tensor& mine) const;

  Group group_;
  std::vector<Range> bands_;
};

}  // namespace towline::vae
