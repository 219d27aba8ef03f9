#pragma once

#include <towline/engine/vae/operators.hpp>

namespace towline::vae {

/// A band is one rank's rows of a decode. This class has the operators that need other ranks' rows
/// too. Each takes this rank's part of its input, and returns this rank's part of what PyTorch's
/// function of that name makes of the whole input. An operator that works on each row alone, such
/// as an activation or nearest upsampling, needs no counterpart here.
///
/// The operators are collectives of the group, so the group's rule on threads applies. They record
/// no gradients. Weights and biases are whole, and those that are optional in PyTorch may be
/// undefined. operators.hpp has more general ones, for parts whose rows need not be in proportion.
class Band {
 public:
  /// `bands` has each rank's rows of the latent.
  Band(Group group, std::vector<Range> bands)
      : group_(std::move(group)), bands_(std::move(bands)) {}

  /// Returns this rank's rows of the latent.
  Range rows() const { return bands_[group_.rank()]; }

  /// Convolves an image or a video, while the border rows are exchanged. Throws
  /// InvalidArgumentError for a convolution that would change the number of rows.
  at::Tensor conv2d(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                    const ConvOptions& options) const;

  /// `input` is [batch, channels, ...], and is split in any of the further dimensions.
  at::Tensor group_norm(const at::Tensor& input, int64_t groups, const at::Tensor& weight,
                        const at::Tensor& bias, double eps) const;

  /// Computes `scaled_dot_product_attention`, with no mask, of tensors whose positions are split
  /// among the ranks.
  at::Tensor attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                       std::optional<double> scale = {}) const;

 private:
  /// Returns the bounds of a quantity that is proportional to each rank's rows, given that this
  /// rank has `mine` of it.
  Bounds bounds_for(int64_t mine) const;

  Group group_;
  std::vector<Range> bands_;
};

}  // namespace towline::vae
