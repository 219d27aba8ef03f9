#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/rsub.h>

#include <towline/common/error.hpp>
#include <towline/engine/vae/pixels.hpp>

namespace towline::vae {
namespace {

/// Fades `tile` in, along `dim`, from the end of the tile `before` it.
void blend(const at::Tensor& before, const at::Tensor& tile, int64_t dim, int64_t extent) {
  extent = std::min({extent, before.size(dim), tile.size(dim)});
  if (extent <= 0) return;
  // This matches how PyTorch multiplies by a Python number: in at least single precision, and
  // rounding each product.
  const at::ScalarType wide = at::toOpMathType(tile.scalar_type());
  const auto weighted = [&](const at::Tensor& pixels, const at::Tensor& weights) {
    const at::Tensor along = weights.view({-1, dim == -2 ? 1 : extent}).to(tile.device(), wide);
    return (pixels.to(wide) * along).to(tile.scalar_type());
  };
  const at::Tensor ramp = at::arange(extent, at::kDouble) / extent;
  const at::Tensor overlap = tile.narrow(dim, 0, extent);
  overlap.copy_(weighted(before.narrow(dim, -extent, extent), at::rsub(ramp, 1)) +
                weighted(overlap, ramp));
}

}  // namespace

at::Tensor crop(const at::Tensor& tensor, const Box& box) {
  return tensor.narrow(-2, box.rows.start, box.rows.size)
      .narrow(-1, box.columns.start, box.columns.size);
}

ImageForm::ImageForm(const at::Tensor& pixels, const Box& latent) {
  if (!pixels.defined()) throw InvalidArgumentError("the decoder returned no tensor");
  if (pixels.dim() < 3 || pixels.numel() == 0 || pixels.size(-2) % latent.rows.size != 0 ||
      pixels.size(-1) % latent.columns.size != 0) {
    throw InvalidArgumentError("the decoder made ", pixels.sizes(), " of ", latent.rows.size,
                               " rows and ", latent.columns.size, " columns, but its result must ",
                               "be a batch that ends in whole multiples of those");
  }
  options_ = pixels.options();
  shape_ = pixels.sizes().vec();
  down_ = pixels.size(-2) / latent.rows.size;
  across_ = pixels.size(-1) / latent.columns.size;
}

Box ImageForm::to_pixels(const Box& latent) const {
  return {latent.rows.times(down_), latent.columns.times(across_)};
}

at::Tensor ImageForm::allocate(const Box& latent) const {
  std::vector<int64_t> shape = shape_;
  shape.end()[-2] = latent.rows.size * down_;
  shape.back() = latent.columns.size * across_;
  return at::empty(shape, options_);
}

Stitcher::Stitcher(const Box& latent, const Tiling& tiling, ImageForm form)
    : latent_(latent), form_(std::move(form)) {
  const Box scale = form_.to_pixels({{0, 1}, {0, 1}});
  rows_ = place_tiles(latent.rows.size, scale.rows.size, tiling.rows, tiling.trim);
  columns_ = place_tiles(latent.columns.size, scale.columns.size, tiling.columns, tiling.trim);
  rows_blended_ = tiling.rows.pixels_blended(scale.rows.size);
  columns_blended_ = tiling.columns.pixels_blended(scale.columns.size);
}

at::Tensor Stitcher::stitch(std::span<const at::Tensor> tiles) const {
  at::Tensor image = form_.allocate(latent_);
  const size_t across = columns_.size();
  for (size_t index = 0; index < tiles.size(); ++index) {
    const at::Tensor& tile = tiles[index];
    if (index >= across) blend(tiles[index - across], tile, -2, rows_blended_);
    if (index % across != 0) blend(tiles[index - 1], tile, -1, columns_blended_);
    const Box place{rows_[index / across], columns_[index % across]};
    crop(image, place).copy_(crop(tile, {{0, place.rows.size}, {0, place.columns.size}}));
  }
  return image;
}

}  // namespace towline::vae
