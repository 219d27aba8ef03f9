#include <ATen/core/grad_mode.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include <towline/engine/vae/decode.hpp>
#include <towline/engine/vae/fingerprint.hpp>
#include <towline/engine/vae/pixels.hpp>
#include <towline/storage/tensor/borrow.hpp>
#include <towline/storage/tensor/devices.hpp>

namespace towline::vae {
namespace {

Box whole_of(const at::Tensor& latent) { return {{0, latent.size(-2)}, {0, latent.size(-1)}}; }

std::string or_default(const auto& value) { return value ? text(*value) : "default"; }

std::string describe_axis(const TileAxis& axis) {
  return text(axis.size, " by ", axis.stride, " blending ", or_default(axis.blend), " keeping ",
              or_default(axis.keep));
}

void agree_on(const Group& group, const std::string& how, const at::Tensor& latent,
              const Sharing& sharing) {
  if (!latent.defined() || latent.dim() < 3 || latent.numel() == 0) {
    throw InvalidArgumentError("a latent is a batch with rows and columns, not ",
                               latent.defined() ? text(latent.sizes()) : "an undefined tensor");
  }
  if (const int root = sharing.root.value_or(0); root < 0 || root >= group.size()) {
    throw InvalidArgumentError("a group of ", group.size(), " has no rank ", root);
  }
  if (const int size = sharing.size.value_or(1); size < 1 || size > group.size()) {
    throw InvalidArgumentError("a group of ", group.size(), " cannot decode on ", size, " ranks");
  }
  try {
    group.agree(text(how, " of ", latent.scalar_type(), latent.sizes(), " with checksum ",
                     fingerprint_values({latent.detach()})[0], " on ",
                     sharing.size.value_or(group.size()), " ranks for ",
                     sharing.root ? text("rank ", *sharing.root) : "all",
                     sharing.weights ? text(" by weights with checksum ", *sharing.weights) : ""));
  } catch (const MismatchError& error) {
    throw MismatchError("ranks must hold the same weights, and decode the same latent in the same ",
                        "way (broadcast it first): ", error.what());
  }
}

/// Returns the subgroup of `count` ranks from `first` on, or nothing if this rank is not in it.
std::optional<Group> ranks_from(const Group& group, int first, int count) {
  std::vector<int> ranks(count);
  for (int index = 0; index < count; ++index) ranks[index] = (first + index) % group.size();
  return group.subgroup(ranks);
}

/// Returns each rank's result, from the `image` that only the root has. The other ranks may have
/// decoded nothing, so they learn even its dtype and shape from the root.
at::Tensor distribute_image(const Group& group, at::Tensor image, at::Device device,
                            const Sharing& sharing) {
  const int root = sharing.root.value_or(0);
  constexpr int64_t kMostDimensions = 64;  // PyTorch's own limit.
  const at::Tensor message = at::zeros({2 + kMostDimensions}, at::kLong);
  int64_t* const words = message.mutable_data_ptr<int64_t>();
  if (group.rank() == root && image.defined()) {
    words[0] = static_cast<int64_t>(image.scalar_type());
    words[1] = std::min(image.dim(), kMostDimensions);
    std::copy_n(image.sizes().begin(), words[1], words + 2);
  }
  group.broadcast(borrow(message), root);
  if (words[1] == 0) return {};
  if (group.rank() != root) {
    image = at::empty(at::IntArrayRef(words + 2, words[1]),
                      at::device(device).dtype(static_cast<at::ScalarType>(words[0])));
    if (sharing.root) image.zero_();
  }
  if (!sharing.root) group.broadcast(borrow(image), root);
  return image;
}

/// Each rank calls `make` for the `pieces` that it owns. Rank 0 receives the part `kept` of each
/// piece's pixels into the tensor that `places` returns for that piece.
void gather_pieces(const Group& workers, const std::vector<Piece>& pieces, Box Piece::* kept,
                   const std::function<at::Tensor(const Piece&)>& make,
                   const std::function<std::vector<at::Tensor>(const ImageForm&)>& places) {
  const auto name_of = [](size_t index) { return text("piece ", index); };
  std::optional<ImageForm> form;
  size_t next = 0;
  const auto make_next = [&]() -> std::optional<TensorSet> {
    while (next < pieces.size() && pieces[next].owner != workers.rank()) ++next;
    if (next == pieces.size()) return std::nullopt;
    const Piece& piece = pieces[next];
    const at::Tensor pixels = make(piece);
    form.emplace(pixels, piece.decoded);
    Box within = piece.*kept;
    within.rows.start -= piece.decoded.rows.start;
    within.columns.start -= piece.decoded.columns.start;
    // The pixels are always copied, because a decoder may write its next result over this one, as a
    // CUDA graph does.
    const at::Tensor own =
        crop(pixels, form->to_pixels(within)).clone(at::MemoryFormat::Contiguous);
    return borrow(NamedTensors{{name_of(next++), own}});
  };
  workers.gather_as_made(0, make_next, [&] {
    NamedTensors named;
    for (const at::Tensor& place : places(*form)) named.emplace_back(name_of(named.size()), place);
    return borrow(named);
  });
}

/// Returns the image on rank 0. The pieces' cores are received directly into it.
at::Tensor gather_cores(const Group& workers, const Box& latent, const std::vector<Piece>& pieces,
                        const std::function<at::Tensor(const Piece&)>& make) {
  at::Tensor image;
  gather_pieces(workers, pieces, &Piece::core, make, [&](const ImageForm& form) {
    image = form.allocate(latent);
    std::vector<at::Tensor> places;
    places.reserve(pieces.size());
    for (const Piece& piece : pieces) places.push_back(crop(image, form.to_pixels(piece.core)));
    return places;
  });
  return image;
}

}  // namespace

at::Tensor run_shared(const Group& group, const std::string& how, const at::Tensor& latent,
                      const Sharing& sharing, const std::function<at::Tensor(const Group&)>& work) {
  const at::NoGradGuard no_grad;
  at::Tensor image;
  group.run([&] {
    agree_on(group, how, latent, sharing);
    const int count = sharing.size.value_or(group.size());
    if (const auto workers = ranks_from(group, sharing.root.value_or(0), count)) {
      image = work(*workers);
    }
    image = distribute_image(group, std::move(image), latent.device(), sharing);
  });
  return image;
}

at::Tensor decode_tiles(const Group& group, const at::Tensor& latent, const Decode& decode,
                        const Tiling& tiling, const Sharing& sharing) {
  const std::string how = text("a decode in tiles (", describe_axis(tiling.rows), "; ",
                               describe_axis(tiling.columns), tiling.trim ? "; trimmed)" : ")");
  return run_shared(group, how, latent, sharing, [&](const Group& workers) {
    const auto pieces = plan_tiles(latent.size(-2), latent.size(-1), tiling, workers.size());
    std::optional<Stitcher> stitcher;
    std::vector<at::Tensor> tiles;
    gather_pieces(
        workers, pieces, &Piece::decoded,
        [&](const Piece& piece) { return decode(crop(latent, piece.decoded)); },
        [&](const ImageForm& form) {
          stitcher.emplace(whole_of(latent), tiling, form);
          for (const Piece& piece : pieces) tiles.push_back(form.allocate(piece.decoded));
          return tiles;
        });
    return stitcher ? stitcher->stitch(tiles) : at::Tensor();
  });
}

at::Tensor decode_patches(const Group& group, const at::Tensor& latent, const Decode& decode,
                          const Patching& patching, const Sharing& sharing) {
  const std::string how = text("a decode in patches (halo ", or_default(patching.halo),
                               ", overlap ", patching.tile_overlap, ')');
  return run_shared(group, how, latent, sharing, [&](const Group& workers) {
    return gather_cores(workers, whole_of(latent),
                        plan_patches(latent.size(-2), latent.size(-1), patching, workers.size()),
                        [&](const Piece& piece) { return decode(crop(latent, piece.decoded)); });
  });
}

at::Tensor decode_exact(const Group& group, const at::Tensor& latent, const DecodeBand& decode,
                        const Sharing& sharing) {
  return run_shared(group, "an exact decode", latent, sharing, [&](const Group& workers) {
    const std::vector<Range> bands = plan_bands(latent.size(-2), workers.size());
    const std::optional<Group> holders = ranks_from(workers, 0, static_cast<int>(bands.size()));
    if (!holders) return at::Tensor();
    std::vector<Piece> pieces;
    for (const Range rows : bands) {
      const Box box{rows, whole_of(latent).columns};
      pieces.push_back({box, box, static_cast<int>(pieces.size())});
    }
    // The decode runs before the gather begins, since the band's operators are collectives
    // themselves.
    at::Tensor pixels;
    holders->run_queued(to_device(latent.device()), [&] {
      pixels = decode(crop(latent, pieces[holders->rank()].core), Band(*holders, bands));
    });
    return gather_cores(*holders, whole_of(latent), pieces,
                        [&](const Piece& /*mine*/) { return std::move(pixels); });
  });
}

at::Tensor decode_locally(const Group& group, const at::Tensor& latent, const Decode& decode,
                          const Sharing& sharing) {
  at::Tensor image;
  group.run([&] {
    agree_on(group, "a local decode", latent, sharing);
    image = decode(latent);
    if (sharing.root.value_or(group.rank()) != group.rank()) image = at::zeros_like(image);
  });
  return image;
}

}  // namespace towline::vae
