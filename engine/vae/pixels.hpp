#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include <towline/engine/vae/plan.hpp>

// From decoded pieces to an image. Rows and columns are a tensor's last two dimensions.

namespace towline::vae {

at::Tensor crop(const at::Tensor& tensor, const Box& box);

/// What a decoder makes of a latent, as learnt from one piece.
class ImageForm {
 public:
  /// Throws InvalidArgumentError unless `pixels` is a whole multiple of `latent` each way.
  ImageForm(const at::Tensor& pixels, const Box& latent);

  Box to_pixels(const Box& latent) const;
  /// Uninitialised pixels for that much of the latent.
  at::Tensor allocate(const Box& latent) const;

 private:
  at::TensorOptions options_;
  std::vector<int64_t> shape_;
  int64_t down_;
  int64_t across_;
};

/// Where the tiles of a latent go in its image.
class Stitcher {
 public:
  /// Throws what `place_tiles` does.
  Stitcher(const Box& latent, const Tiling& tiling, ImageForm form);

  /// `tiles` are in the plan's order, and are blended in place. The arithmetic and its order are
  /// those of diffusers' `tiled_decode`, so that the bits are too.
  at::Tensor stitch(std::span<const at::Tensor> tiles) const;

 private:
  Box latent_;
  ImageForm form_;
  std::vector<Range> rows_;
  std::vector<Range> columns_;
  int64_t rows_blended_;
  int64_t columns_blended_;
};

}  // namespace towline::vae
