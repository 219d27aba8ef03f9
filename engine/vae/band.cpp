#include <ATen/core/grad_mode.h>
#include <ATen/ops/scaled_dot_product_attention.h>

#include <towline/engine/vae/band.hpp>

namespace towline::vae {

Bounds Band::bounds_for(int64_t mine) const {
  if (mine == 0 || mine % rows().size != 0) {
    throw InvalidArgumentError("a band of ", rows().size, " latent rows has become ", mine,
                               ", which is not a whole multiple");
  }
  Bounds bounds{0};
  for (const Range band : bands_) bounds.push_back(band.times(mine / rows().size).end());
  return bounds;
}

at::Tensor Band::conv2d(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                        const ConvOptions& options) const {
  const Bounds bounds = bounds_for(input.size(-2));
  const std::optional<SplitRows> output = convolve(group_, {input, bounds}, weight, bias, options);
  if (!output || output->bounds != bounds) {
    throw InvalidArgumentError("a band's convolution must keep the number of rows, and this one, ",
                               "with a kernel of ", weight.sizes(), ", does not");
  }
  return output->mine;
}

at::Tensor Band::group_norm(const at::Tensor& input, int64_t groups, const at::Tensor& weight,
                            const at::Tensor& bias, double eps) const {
  if (input.dim() < 3 || input.numel() == 0) {
    throw InvalidArgumentError("cannot normalise ", input.sizes());
  }
  const int64_t positions = bounds_for(input.numel() / input.size(0) / input.size(1)).back();
  return vae::group_norm(group_, input, positions, groups, weight, bias, eps);
}

at::Tensor Band::attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                           std::optional<double> scale) const {
  const at::NoGradGuard no_grad;
  const at::Tensor keys = gather_rows(group_, {key, bounds_for(key.size(-2))});
  const at::Tensor values = gather_rows(group_, {value, bounds_for(value.size(-2))});
  return at::scaled_dot_product_attention(query, keys, values, {}, 0, /*is_causal=*/false, scale);
}

}  // namespace towline::vae
