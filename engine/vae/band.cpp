#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/batch_norm_update_stats.h>
#include <ATen/ops/conv2d.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/native_batch_norm.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include <towline/engine/vae/band.hpp>
#include <towline/engine/vae/exchange.hpp>
#include <towline/storage/tensor/borrow.hpp>

namespace towline::vae {
namespace {

/// Where the channels are innermost, moments are taken over this many positions at a time. The
/// CPU's kernel for that layout sums in single precision, which drifts over longer runs.
constexpr int64_t kRunPositions = 2048;

std::vector<int64_t> with_rows(const at::Tensor& tensor, int64_t rows) {
  std::vector<int64_t> shape = tensor.sizes().vec();
  shape.end()[-2] = rows;
  return shape;
}

at::Tensor first_rows(const at::Tensor& tensor, int64_t count) {
  return tensor.narrow(-2, 0, count);
}

at::Tensor last_rows(const at::Tensor& tensor, int64_t count) {
  return tensor.narrow(-2, tensor.size(-2) - count, count);
}

at::TensorOptions for_arithmetic(const at::Tensor& tensor) {
  return tensor.options().dtype(at::toOpMathType(tensor.scalar_type()));
}

/// Returns each channel's sum of values and sum of squares, for a batch of one. The result has the
/// shape [2, channels], in double precision.
at::Tensor sum_channels(const at::Tensor& item) {
  const int64_t per_row = item.numel() / item.size(1) / item.size(2);
  const bool in_runs = item.is_cpu() && item.stride(1) == 1;
  const int64_t rows = in_runs ? std::max<int64_t>(kRunPositions / per_row, 1) : item.size(2);
  // Given running statistics, the kernel answers in their precision and not the input's.
  const at::Tensor running = at::zeros({2, item.size(1)}, for_arithmetic(item));
  at::Tensor sums = at::zeros_like(running, at::kDouble);
  for (const at::Tensor& run : item.split(rows, 2)) {
    const auto [mean, variance] = at::batch_norm_update_stats(run, running[0], running[1], 0);
    const at::Tensor wide = mean.to(at::kDouble);
    sums.add_(at::stack({wide, wide.square() + variance}), run.size(2) * per_row);
  }
  return sums;
}

}  // namespace

std::vector<Range> Band::shares(int64_t mine) const {
  if (mine == 0 || mine % rows().size != 0) {
    throw InvalidArgumentError("a band of ", rows().size, " latent rows has become ", mine,
                               ", which is not a whole multiple");
  }
  std::vector<Range> scaled;
  scaled.reserve(bands_.size());
  for (const Range band : bands_) scaled.push_back(band.times(mine / rows().size));
  return scaled;
}

at::Tensor Band::conv2d(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                        const ConvOptions& options) const {
  const at::NoGradGuard no_grad;
  const int64_t half = weight.size(-2) / 2;
  const int64_t depth = half * options.dilation[0];
  if (weight.size(-2) % 2 == 0 || options.stride[0] != 1 || options.padding[0] != depth) {
    throw InvalidArgumentError("a convolution must keep the number of rows, but this one has a ",
                               "kernel of ", weight.size(-2), ", a stride of ", options.stride[0],
                               " and a padding of ", options.padding[0]);
  }
  const auto convolve_band = [&] {
    return at::conv2d(input, weight, bias, options.stride, options.padding, options.dilation,
                      options.groups);
  };
  if (depth == 0 || group_.size() == 1) return convolve_band();

  // The band is convolved as if zeros lay around it. Since that is linear, what the real rows
  // there contribute can be added afterwards, and the band is never copied to make room for them.
  const int64_t edge = std::min(depth, input.size(-2));
  const std::vector<int64_t> shape = with_rows(input, 2 * depth - options.dilation[0]);
  const at::Tensor above = at::zeros(shape, input.options());
  const at::Tensor below = at::zeros(shape, input.options());
  at::Tensor output;
  swap_borders(
      group_, shares(input.size(-2)),
      {borrow(first_rows(input, edge).contiguous()), borrow(last_rows(input, edge).contiguous())},
      {borrow(first_rows(above, depth)), borrow(last_rows(below, depth))},
      [&] { output = convolve_band(); });
  const auto contribution = [&](const at::Tensor& rows, const at::Tensor& kernel) {
    const std::array<int64_t, 2> padding{0, options.padding[1]};
    return at::conv2d(rows, kernel, {}, options.stride, padding, options.dilation, options.groups);
  };
  if (group_.rank() > 0) {
    first_rows(output, edge).add_(first_rows(contribution(above, first_rows(weight, half)), edge));
  }
  if (group_.rank() + 1 < group_.size()) {
    last_rows(output, edge).add_(last_rows(contribution(below, last_rows(weight, half)), edge));
  }
  return output;
}

at::Tensor Band::group_norm(const at::Tensor& input, int64_t groups, const at::Tensor& weight,
                            const at::Tensor& bias, double eps) const {
  if (input.dim() < 3 || input.numel() == 0 || groups < 1 || input.size(1) % groups != 0) {
    throw InvalidArgumentError("cannot normalise ", input.sizes(), " in ", groups, " groups");
  }
  const at::NoGradGuard no_grad;
  const int64_t batch = input.size(0);
  std::vector<at::Tensor> items;
  for (const at::Tensor& item : input.split(1)) items.push_back(sum_channels(item));
  const at::Tensor sums = at::stack(items, 1).view({2, batch, groups, -1}).sum(-1);
  group_.all_reduce(borrow(sums));
  const at::Tensor means = sums / shares(input.numel() / batch / groups).back().end();

  const auto narrowed = [&](const at::Tensor& tensor) {
    return tensor.defined() ? tensor.to(for_arithmetic(input)) : tensor;
  };
  const auto by_channel = [&](const at::Tensor& by_group) {
    return narrowed(by_group).repeat_interleave(input.size(1) / groups, 1);
  };
  const at::Tensor mean = by_channel(means[0]);
  const at::Tensor variance = by_channel((means[1] - means[0].square()).clamp_min(0));
  // Once the statistics are known, each item's group norm is a batch norm, which takes one pass and
  // rounds once.
  at::Tensor output = at::empty_like(input);
  for (int64_t index = 0; index < batch; ++index) {
    at::Tensor item = output.narrow(0, index, 1);
    at::Tensor no_mean = at::empty({0}, mean.options());
    at::Tensor no_deviation = at::empty({0}, mean.options());
    at::native_batch_norm_out(item, no_mean, no_deviation, input.narrow(0, index, 1),
                              narrowed(weight), narrowed(bias), mean[index], variance[index],
                              /*training=*/false, /*momentum=*/0, eps);
  }
  return output;
}

at::Tensor Band::gather_rows(const at::Tensor& mine) const {
  if (group_.size() == 1) return mine;
  const std::vector<Range> all = shares(mine.size(-2));
  at::Tensor whole = at::empty(with_rows(mine, all.back().end()), mine.options());
  gather_bands(group_, all, borrow(mine.contiguous()), borrow(whole));
  return whole;
}

at::Tensor Band::attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                           std::optional<double> scale) const {
  const at::NoGradGuard no_grad;
  const at::Tensor keys = gather_rows(key);
  const at::Tensor values = gather_rows(value);
  return at::scaled_dot_product_attention(query, keys, values, {}, 0, /*is_causal=*/false, scale);
}

}  // namespace towline::vae
