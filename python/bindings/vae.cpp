#include <pybind11/functional.h>
#include <torch/csrc/utils/pybind.h>

#include <set>

#include <towline/engine/vae/decode.hpp>
#include <towline/engine/vae/fingerprint.hpp>

#include "bindings.hpp"

namespace towline::python {

void bind_vae(py::module_& module) {
  using Number = std::optional<int64_t>;
  using Pair = std::array<int64_t, 2>;
  using Weight = std::optional<at::Tensor>;

  py::class_<vae::Sharing>(module, "Sharing")
      .def(py::init<std::optional<int>, std::optional<int>, std::optional<uint64_t>>());
  py::class_<vae::TileAxis>(module, "TileAxis")
      .def(py::init<int64_t, int64_t, Number, Number>())
      .def_readonly("size", &vae::TileAxis::size)
      .def_readonly("stride", &vae::TileAxis::stride);
  py::class_<vae::Tiling>(module, "Tiling")
      .def(py::init<vae::TileAxis, vae::TileAxis, bool>())
      .def_readonly("rows", &vae::Tiling::rows)
      .def_readonly("columns", &vae::Tiling::columns);
  py::class_<vae::Patching>(module, "Patching").def(py::init<Number, int64_t>());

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
  module.def("decode_tiles", &vae::decode_tiles, Blocks());
  module.def("decode_patches", &vae::decode_patches, Blocks());
  module.def("decode_exact", &vae::decode_exact, Blocks());
  module.def("decode_locally", &vae::decode_locally, Blocks());
}

}  // namespace towline::python
