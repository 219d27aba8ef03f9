#pragma once

#include <towline/engine/vae/split_rows.hpp>

// These are the operators that need other ranks' rows. Each takes this rank's part of its input,
// and returns this rank's part of what PyTorch makes of the whole input. They are collectives of
// the group, and record no gradients. Weights and biases are whole, and those that are optional in
// PyTorch may be undefined.
//
// An operator that returns nothing does so on every rank, before it has moved a row. Its input is
// then too thin, or its arguments are of a kind that it does not split.

namespace towline::vae {

/// The options of PyTorch's `conv2d` and `conv3d`. Each list has one number for all dimensions, or
/// ends with those for rows and columns. Padding is with zeros.
struct ConvOptions {
  std::vector<int64_t> stride = {1};
  std::vector<int64_t> padding = {0};
  std::vector<int64_t> dilation = {1};
  int64_t groups = 1;
};

/// Convolves an image or a video. A row of the result goes to the rank that has the middle of its
/// window, so that results which a model adds together are split alike.
std::optional<SplitRows> convolve(const Group& group, const SplitRows& input,
                                  const at::Tensor& weight, const at::Tensor& bias,
                                  const ConvOptions& options);

/// Computes `pad`, whose `amounts` reach at least to the rows. The new rows belong to the first and
/// last ranks. The others keep that much room, where the next convolution receives its halo.
std::optional<SplitRows> pad_rows(const Group& group, const SplitRows& input,
                                  const std::vector<int64_t>& amounts, const std::string& mode,
                                  std::optional<double> value);

/// `input` is [batch, channels, ...], and is split in any of the further dimensions. Each channel
/// of the whole input has `positions` elements.
at::Tensor group_norm(const Group& group, const at::Tensor& input, int64_t positions,
                      int64_t groups, const at::Tensor& weight, const at::Tensor& bias, double eps);

/// Multiplies matrices whose inner dimension is split alike, as linear attention's keys and values
/// are. Every rank gets the whole product.
at::Tensor contract(const Group& group, const at::Tensor& left, const at::Tensor& right);

}  // namespace towline::vae
