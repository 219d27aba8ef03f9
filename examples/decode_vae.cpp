// Decodes one latent across processes with a LibTorch decoder, in each mode, and compares with the
// decode of one process. The weights are random.
//
//   decode_vae [BACKEND [RANKS]]

#include <ATen/Context.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/upsample_nearest2d.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/normalization.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <iostream>

#include <towline/engine/launch.hpp>
#include <towline/engine/vae/decode.hpp>

namespace {

namespace nn = torch::nn;
namespace vae = towline::vae;

constexpr int64_t kChannels = 16;
constexpr int64_t kGroups = 4;

struct Decoder : nn::Module {
  nn::Conv2d in = register_module("in", nn::Conv2d(nn::Conv2dOptions(4, kChannels, 3).padding(1)));
  nn::GroupNorm norm = register_module("norm", nn::GroupNorm(kGroups, kChannels));
  nn::Conv2d out =
      register_module("out", nn::Conv2d(nn::Conv2dOptions(kChannels, 3, 3).padding(1)));

  // With a band, `x` has only some of the rows, and the band runs the three operators that need
  // other rows.
  at::Tensor forward(at::Tensor x, const vae::Band* band = nullptr) {
    const auto convolve = [&](nn::Conv2d& layer, const at::Tensor& input) {
      return band != nullptr ? band->conv2d(input, layer->weight, layer->bias, {.padding = {1, 1}})
                             : layer(input);
    };
    x = convolve(in, x);
    const at::Tensor tokens = x.flatten(2).transpose(1, 2);
    const at::Tensor mixed = band != nullptr
                                 ? band->attention(tokens, tokens, tokens)
                                 : at::scaled_dot_product_attention(tokens, tokens, tokens);
    x = x + mixed.transpose(1, 2).reshape_as(x);
    x = band != nullptr
            ? band->group_norm(x, kGroups, norm->weight, norm->bias, norm->options.eps())
            : norm(x);
    return convolve(out, at::upsample_nearest2d(at::silu(x), {2 * x.size(2), 2 * x.size(3)}));
  }
};

bool run(const towline::Group& group) {
  const at::NoGradGuard no_grad;
  at::manual_seed(1);  // All ranks must have the same weights and latent.
  Decoder decoder;
  const at::Tensor latent = at::randn({1, 4, 27, 20});
  const vae::Decode decode = [&](const at::Tensor& part) { return decoder.forward(part); };
  const vae::DecodeBand decode_band = [&](const at::Tensor& rows, const vae::Band& band) {
    return decoder.forward(rows, &band);
  };
  const vae::Tiling tiling{.rows = {16, 12}, .columns = {16, 12}};

  const at::Tensor exact = vae::decode_exact(group, latent, decode_band);
  const at::Tensor tiles = vae::decode_tiles(group, latent, decode, tiling);
  const at::Tensor patches = vae::decode_patches(group, latent, decode);

  const at::Tensor whole = decode(latent);
  const auto error = [&](const at::Tensor& image) {
    return ((image - whole).norm() / whole.norm()).item<double>();
  };
  const bool same_tiles =
      tiles.equal(vae::decode_tiles(group, latent, decode, tiling, {.size = 1}));
  if (group.rank() == 0) {
    std::cout << group.size() << " ranks over " << group.route(group.size() - 1)
              << "\nrelative error from the whole image's decode:\n  exact " << error(exact)
              << "\n  patch " << error(patches) << "\n  tile  " << error(tiles)
              << (same_tiles ? ", the same bits as" : ", DIFFERENT from") << " one rank's tiles\n";
  }
  return error(exact) < 1e-4 && error(patches) < 0.2 && same_tiles;
}

}  // namespace

int main(int count, char** words) try {
  const towline::GroupOptions options{.agent = {.backend = count > 1 ? words[1] : "auto"}};
  const int size = count > 2 ? std::stoi(words[2]) : 2;
  // Under torchrun, `join_launched_group` would do. Here the ranks are forked, and meet in a file.
  std::string path = std::filesystem::temp_directory_path() / "decode_vae.XXXXXX";
  if (::close(::mkstemp(path.data())) != 0) towline::throw_errno(errno, "cannot make " + path);
  int rank = size - 1;
  while (rank > 0 && ::fork() != 0) --rank;
  if (rank > 0) ::prctl(PR_SET_PDEATHSIG, SIGKILL);

  bool passed = run(
      towline::join_group(c10::make_intrusive<c10d::FileStore>(path, size), rank, size, options));
  for (int status = 0; ::wait(&status) > 0;) passed = passed && status == 0;
  if (rank == 0 && passed) std::cout << "all as expected\n";
  return passed ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
