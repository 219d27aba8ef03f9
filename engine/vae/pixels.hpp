#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include <towline/engine/vae/plan.hpp>

// This header assembles decoded pieces into an image. decode.cpp uses it on the thread that called
// the decode. Rows and columns are a tensor's last two dimensions.

namespace towline::vae {

at::Tensor crop(const at::Tensor& tensor, const Box& box);

/// Describes a decoder's output: its dtype, device, leading dimensions and scale. These are learnt
/// from one decoded piece.
class ImageForm {
 public:
  /// Throws InvalidArgumentError unless `pixels` is a whole multiple of `latent` each way.
  ImageForm(const at::Tensor& pixels, const Box& latent);

  Box to_pixels(const Box& latent) const;
  /// Returns uninitialised pixels for that box of the latent.
  at::Tensor allocate(const Box& latent) const;

 private:
  at::TensorOptions options_;
  std::vector<int64_t> shape_;
  int64_t down_;
  int64_t across_;
};

/// Blends the decoded tiles of a latent, and copies them to their places in the image.
class Stitcher {
 public:
  /// Throws InvalidArgumentError unless the tiles fill the image, as `place_tiles` does.
  Stitcher(const Box& latent, const Tiling& tiling, ImageForm form);

  /// `tiles` are in the plan's order, and are blended in place. The arithmetic and its order are
  /// those of diffusers' `tiled_decode`, so the result is the same bit for bit.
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
