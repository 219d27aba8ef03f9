#pragma once

#include <functional>

#include <towline/engine/vae/band.hpp>

// Ranks that hold the same latent share its decode. A latent and an image are batches whose last
// two dimensions are rows and columns, and the image has a whole multiple of the latent's of each.
//
// Each function is a round of the group, which all of its ranks call: it returns on all, or throws
// on all. Ranks whose latents, weights or arguments differ get MismatchError before anything is
// decoded. The decoder runs on the calling thread, and but for `decode_locally` without gradients.

namespace towline::vae {

struct Sharing {
  /// The one rank that gets the image; the others get an empty batch of it. By default all get it.
  std::optional<int> root = {};
  /// How many ranks decode, counting on from the root or rank 0. By default all.
  std::optional<int> size = {};
  /// A checksum of the decoder's weights, such as their `fingerprint`, for the ranks to compare.
  std::optional<uint64_t> weights = {};
};

using Decode = std::function<at::Tensor(const at::Tensor& latent)>;

/// Overlapping tiles, blended. Each travels to the root while its rank decodes the next.
at::Tensor decode_tiles(const Group& group, const at::Tensor& latent, const Decode& decode,
                        const Tiling& tiling = {}, const Sharing& sharing = {});

/// A block for each rank, decoded with a halo and cropped. This only comes near the whole image's
/// decode, since a block's normalisation and attention do not see the others.
at::Tensor decode_patches(const Group& group, const at::Tensor& latent, const Decode& decode,
                          const Patching& patching = {}, const Sharing& sharing = {});

/// A decoder that is given this rank's rows of the latent, and uses the band's operators.
using DecodeBand = std::function<at::Tensor(const at::Tensor& rows, const Band& band)>;

/// The whole image's decode, to rounding, with no row computed twice.
at::Tensor decode_exact(const Group& group, const at::Tensor& latent, const DecodeBand& decode,
                        const Sharing& sharing = {});

/// Every rank decodes all of it, with the same checks and the same kind of result as above.
at::Tensor decode_locally(const Group& group, const at::Tensor& latent, const Decode& decode,
                          const Sharing& sharing = {});

}  // namespace towline::vae
