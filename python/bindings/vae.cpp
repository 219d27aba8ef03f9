#include <pybind11/functional.h>
#include <torch/csrc/utils/pybind.h>

#include <set>

#include <towline/engine/vae/decode.hpp>
#include <towline/engine/vae/fingerprint.hpp>

#include "bindings.hpp"

namespace towline::python {

void bind_vae(py::module_& module) {
  using Pair = std::array<int64_t, 2>;
  using Weight = std::optional<at::Tensor>;

  py::class_<vae::Sharing>(module, "Sharing")
      .def(py::init<std::optional<int>, std::optional<int>, std::optional<uint64_t>>());
  const py::class_<vae::Tiling> opaque_tiling(module, "Tiling");
  py::class_<vae::DecodeRequest>(module, "DecodeRequest")
      .def(py::init<vae::Tiling, bool, bool>())
      .def_readwrite("tiled_by", &vae::DecodeRequest::tiled_by)
      .def_readwrite("obstacle", &vae::DecodeRequest::obstacle);
  py::enum_<vae::DecodeMode> modes(module, "DecodeMode");
  for (uint8_t mode = 0; const char* name : vae::kDecodeModeNames) {
    modes.value(name, vae::DecodeMode{mode++});
  }
  py::class_<vae::DecodePlan>(module, "DecodePlan")
      .def_readonly("mode", &vae::DecodePlan::mode)
      .def_readonly("reason", &vae::DecodePlan::reason)
      .def_readonly("in_tiles", &vae::DecodePlan::in_tiles);

  py::class_<vae::Band>(module, "Band", Handle())
      .def(
          "conv2d",
          [](const vae::Band& band, const at::Tensor& input, const at::Tensor& weight,
             const Weight& bias, Pair stride, Pair padding, Pair dilation, int64_t groups) {
            return band.conv2d(input, weight, bias.value_or(at::Tensor()),
                               {stride, padding, dilation, groups});
          },
          Blocks())
      .def(
          "group_norm",
          [](const vae::Band& band, const at::Tensor& input, int64_t groups, const Weight& weight,
             const Weight& bias, double eps) {
            return band.group_norm(input, groups, weight.value_or(at::Tensor()),
                                   bias.value_or(at::Tensor()), eps);
          },
          Blocks())
      .def("attention", &vae::Band::attention, Blocks());

  module.def("fingerprint", &vae::fingerprint, Blocks());
  module.def("fingerprint_values", &vae::fingerprint_values, Blocks());
  module.def("band_heights", [](int64_t height, int ranks) {
    std::set<int64_t> heights;
    for (const vae::Range band : vae::plan_bands(height, ranks)) heights.insert(band.size);
    return heights;
  });
  module.def("tiling_by_overlap", &vae::tiling_by_overlap);
  module.def("tiling_by_pixels", &vae::tiling_by_pixels);
  module.def("plan_decode", &vae::plan_decode);
  module.def(
      "decode_pieces",
      [](const Group& group, const at::Tensor& latent, const vae::Decode& decode,
         const vae::DecodePlan& plan, const vae::Sharing& sharing) {
        return plan.mode == vae::DecodeMode::kPatch
                   ? vae::decode_patches(group, latent, decode, plan.patching, sharing)
                   : vae::decode_tiles(group, latent, decode, plan.tiling, sharing);
      },
      Blocks());
  module.def("decode_exact", &vae::decode_exact, Blocks());
  module.def("decode_locally", &vae::decode_locally, Blocks());
}

}  // namespace towline::python
