#pragma once

#include <functional>

#include <towline/engine/vae/band.hpp>

// These functions let ranks that hold the same latent share its decode. A latent and an image are
// batches whose last two dimensions are rows and columns. The image's size in each is a whole
// multiple of the latent's.
//
// Each function is a round of the group, which all of its ranks call: it returns on all, or throws
// on all. Ranks whose latents, weights or arguments differ get MismatchError before anything is
// decoded. The decoder runs on the calling thread. Except in `decode_locally`, it runs without
// gradients.

namespace towline::vae {

struct Sharing {
  /// If this is set, only this rank gets the image, and the others get zeros of its shape. By
  /// default all ranks get the image.
  std::optional<int> root = {};
  /// The number of ranks that decode, counted from the root or else rank 0. By default all do.
  std::optional<int> size = {};
  /// A checksum of the decoder's weights, such as their `fingerprint`, for the ranks to compare.
  std::optional<uint64_t> weights = {};
};

/// Does what the functions below have in common. It checks that the ranks agree on `how` and on the
/// other arguments, and runs `work` on the subgroup of ranks that decode. The first of those must
/// return the result, which is then distributed. If that is undefined, so is every rank's.
at::Tensor run_shared(const Group& group, const std::string& how, const at::Tensor& latent,
                      const Sharing& sharing, const std::function<at::Tensor(const Group&)>& work);

using Decode = std::function<at::Tensor(const at::Tensor& latent)>;

/// Decodes overlapping tiles, and blends them. Each tile travels to the root while its rank decodes
/// the next.
at::Tensor decode_tiles(const Group& group, const at::Tensor& latent, const Decode& decode,
                        const Tiling& tiling = {}, const Sharing& sharing = {});

/// Decodes one block on each rank, with a halo that is then cropped. The result only approximates
/// the whole image's decode, since a block's normalisation and attention do not see the other
/// blocks.
at::Tensor decode_patches(const Group& group, const at::Tensor& latent, const Decode& decode,
                          const Patching& patching = {}, const Sharing& sharing = {});

/// A decoder that is given this rank's rows of the latent, and uses the band's operators.
using DecodeBand = std::function<at::Tensor(const at::Tensor& rows, const Band& band)>;

/// Decodes one band of rows on each rank. The result equals the whole image's decode, up to
/// rounding, and no row is computed twice.
at::Tensor decode_exact(const Group& group, const at::Tensor& latent, const DecodeBand& decode,
                        const Sharing& sharing = {});

/// Decodes the whole latent on every rank, with the same checks and the same kind of result as the
/// functions above.
at::Tensor decode_locally(const Group& group, const at::Tensor& latent, const Decode& decode,
                          const Sharing& sharing = {});

}  // namespace towline::vae
