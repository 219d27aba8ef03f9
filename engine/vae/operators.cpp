#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/batch_norm_update_stats.h>
#include <ATen/ops/conv2d.h>
#include <ATen/ops/conv3d.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/matmul.h>
#include <ATen/ops/native_batch_norm.h>
#include <ATen/ops/pad.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include <towline/engine/vae/operators.hpp>

namespace towline::vae {
namespace {

/// Where the channels are innermost, moments are taken over this many positions at a time. The
/// CPU's kernel for that layout sums in single precision, which drifts over longer runs.
constexpr int64_t kRunPositions = 2048;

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

/// One convolution, with a number for each of its dimensions in each option.
struct Convolution {
  Convolution(at::Tensor kernel, ConvOptions given)
      : weight(std::move(kernel)), options(std::move(given)) {
    for (std::vector<int64_t>* list : {&options.stride, &options.padding, &options.dilation}) {
      if (list->size() == 1) list->resize(weight.dim() - 2, int64_t{list->front()});
      if (std::ssize(*list) != weight.dim() - 2) {
        throw InvalidArgumentError("a kernel of ", weight.sizes(), " takes no option of ",
                                   list->size(), " numbers");
      }
    }
  }

  int64_t stride() const { return options.stride.end()[-2]; }
  int64_t padding() const { return options.padding.end()[-2]; }
  int64_t dilation() const { return options.dilation.end()[-2]; }
  /// Returns the number of rows that a window spans.
  int64_t span() const { return (weight.size(-2) - 1) * dilation() + 1; }

  at::Tensor apply(const at::Tensor& input, const at::Tensor& kernel, const at::Tensor& bias,
                   int64_t row_padding) const {
    std::vector<int64_t> padding = options.padding;
    padding.end()[-2] = row_padding;
    const auto& [stride, unused, dilation, groups] = options;
    return weight.dim() == 4 ? at::conv2d(input, kernel, bias, stride, padding, dilation, groups)
                             : at::conv3d(input, kernel, bias, stride, padding, dilation, groups);
  }

  at::Tensor weight;
  ConvOptions options;
};

/// Convolves the band as if zeros lay around it, while the border rows travel. Since that is
/// linear, what those rows contribute can be added afterwards, and the band is never copied to make
/// room for them. The convolution must keep the number of rows.
at::Tensor convolve_then_correct(const Group& group, const SplitRows& input,
                                 const Convolution& conv, const at::Tensor& bias) {
  const at::Tensor& band = input.mine;
  const int64_t depth = conv.padding();
  const int64_t edge = std::min(depth, band.size(-2));
  const std::vector<int64_t> shape = with_rows(band, 2 * depth - conv.dilation());
  const at::Tensor above = at::zeros(shape, band.options());
  const at::Tensor below = at::zeros(shape, band.options());
  at::Tensor output;
  std::vector<Range> windows = bands_of(input.bounds);
  const Range held = windows[group.rank()];
  for (Range& rows : windows) rows = {rows.start - depth, rows.size + 2 * depth};
  const auto place_for = [&](Range rows) {
    return rows.start < held.start
               ? above.narrow(-2, rows.start - (held.start - depth), rows.size)
               : last_rows(below, depth).narrow(-2, rows.start - held.end(), rows.size);
  };
  receive_rows(group, input, windows, place_for,
               [&] { output = conv.apply(band, conv.weight, bias, depth); });
  const int64_t half = conv.weight.size(-2) / 2;
  if (group.rank() > 0) {
    const at::Tensor added = conv.apply(above, first_rows(conv.weight, half), {}, 0);
    first_rows(output, edge).add_(first_rows(added, edge));
  }
  if (group.rank() + 1 < group.size()) {
    const at::Tensor added = conv.apply(below, last_rows(conv.weight, half), {}, 0);
    last_rows(output, edge).add_(last_rows(added, edge));
  }
  return output;
}

int64_t thinnest_band(const Bounds& bounds) {
  return std::ranges::min(bands_of(bounds), {}, &Range::size).size;
}

/// Has the first and last ranks swap the rows that circular padding took from their own bands.
void wrap_around(const Group& group, const at::Tensor& padded, int64_t top, int64_t bottom) {
  const int last = group.size() - 1;
  const at::Tensor above = first_rows(padded, top);
  const at::Tensor below = last_rows(padded, bottom);
  if (group.rank() == 0) {
    exchange_tensors(group, {{last, below}}, {{last, above}});
  } else if (group.rank() == last) {
    exchange_tensors(group, {{0, above}}, {{0, below}});
  } else {
    exchange_tensors(group, {}, {});
  }
}

}  // namespace

std::optional<SplitRows> convolve(const Group& group, const SplitRows& input,
                                  const at::Tensor& weight, const at::Tensor& bias,
                                  const ConvOptions& options) {
  if (weight.dim() != 4 && weight.dim() != 5) return std::nullopt;
  const at::NoGradGuard no_grad;
  const Convolution conv(weight, options);
  const int64_t stride = conv.stride();
  const int64_t padding = conv.padding();
  const int64_t span = conv.span();
  if (stride < 1 || input.bounds.back() + 2 * padding < span) return std::nullopt;
  Bounds bounds = input.bounds;
  for (int64_t& bound : std::span(bounds).subspan(1)) {
    bound = (bound + padding - (span - 1) / 2 + stride - 1) / stride;
  }
  bounds.back() = (input.bounds.back() + 2 * padding - span) / stride + 1;
  if (thinnest_band(bounds) < 1) return std::nullopt;

  if (group.size() == 1) return SplitRows{conv.apply(input.mine, weight, bias, padding), bounds};
  if (stride == 1 && padding > 0 && span == 2 * padding + 1 && weight.size(-2) % 2 == 1) {
    return SplitRows{convolve_then_correct(group, input, conv, bias), bounds};
  }
  std::vector<Range> windows = bands_of(bounds);
  for (Range& rows : windows) {
    rows = {rows.start * stride - padding, (rows.size - 1) * stride + span};
  }
  return SplitRows{conv.apply(fetch_rows(group, input, windows), weight, bias, 0), bounds};
}

std::optional<SplitRows> pad_rows(const Group& group, const SplitRows& input,
                                  const std::vector<int64_t>& amounts, const std::string& mode,
                                  std::optional<double> value) {
  const int64_t top = amounts.at(2);
  const int64_t bottom = amounts.at(3);
  const bool copies_rows = mode == "reflect" || mode == "circular";
  if (std::min(top, bottom) < 0 ||
      (copies_rows && std::max(top, bottom) >= thinnest_band(input.bounds))) {
    return std::nullopt;
  }
  const at::NoGradGuard no_grad;
  SplitRows output{
      {}, input.bounds, at::pad(input.mine, amounts, mode, value), input.bounds[group.rank()]};
  if (mode == "circular" && group.size() > 1) wrap_around(group, output.padded, top, bottom);
  for (int64_t& bound : std::span(output.bounds).subspan(1)) bound += top;
  output.bounds.back() += bottom;
  const Range rows = rows_of(output.bounds, group.rank());
  output.mine = output.padded.narrow(-2, rows.start - output.padded_start, rows.size);
  return output;
}

at::Tensor group_norm(const Group& group, const at::Tensor& input, int64_t positions,
                      int64_t groups, const at::Tensor& weight, const at::Tensor& bias,
                      double eps) {
  if (input.dim() < 3 || input.numel() == 0 || groups < 1 || input.size(1) % groups != 0) {
    throw InvalidArgumentError("cannot normalise ", input.sizes(), " in ", groups, " groups");
  }
  const at::NoGradGuard no_grad;
  const int64_t batch = input.size(0);
  std::vector<at::Tensor> items;
  for (const at::Tensor& item : input.split(1)) items.push_back(sum_channels(item));
  const at::Tensor sums =
      sum_over_ranks(group, at::stack(items, 1).view({2, batch, groups, -1}).sum(-1));
  const at::Tensor means = sums / (positions * (input.size(1) / groups));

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

at::Tensor contract(const Group& group, const at::Tensor& left, const at::Tensor& right) {
  const at::NoGradGuard no_grad;
  return sum_over_ranks(group, at::matmul(left, right));
}

}  // namespace towline::vae
