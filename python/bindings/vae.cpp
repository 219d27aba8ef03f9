#include <pybind11/functional.h>
#include <torch/csrc/utils/pybind.h>

#include <towline/engine/vae/decode.hpp>
#include <towline/engine/vae/fingerprint.hpp>
#include <towline/storage/tensor/devices.hpp>

#include "bindings.hpp"

namespace towline::python {

void bind_vae(py::module_& module) {
  using Numbers = std::vector<int64_t>;
  using Weight = std::optional<at::Tensor>;

  py::class_<vae::Sharing>(module, "Sharing")
      .def(py::init<std::optional<int>, std::optional<int>, std::optional<uint64_t>>());
  const py::class_<vae::Tiling> opaque_tiling(module, "Tiling");
  py::class_<vae::DecodeRequest>(module, "DecodeRequest")
      .def(py::init<vae::Tiling, bool, bool>())
      .def_readwrite("tiling_enabled", &vae::DecodeRequest::tiling_enabled)
      .def_readwrite("must_tile", &vae::DecodeRequest::must_tile)
      .def_readwrite("tiled_by", &vae::DecodeRequest::tiled_by)
      .def_readwrite("obstacle", &vae::DecodeRequest::obstacle);
  py::enum_<vae::DecodeMode> modes(module, "DecodeMode");
  for (uint8_t mode = 0; const char* name : vae::kDecodeModeNames) {
    modes.value(name, vae::DecodeMode{mode++});
  }
  py::class_<vae::DecodePlan>(module, "DecodePlan")
      .def_readonly("mode", &vae::DecodePlan::mode)
      .def_readonly("reason", &vae::DecodePlan::reason);

  py::class_<vae::SplitRows>(module, "SplitRows")
      .def(py::init<at::Tensor, vae::Bounds>())
      .def_readonly("mine", &vae::SplitRows::mine)
      .def_readonly("bounds", &vae::SplitRows::bounds);
  module.def(
      "fetch_rows",
      [](const Group& group, const vae::SplitRows& input,
         const std::vector<std::pair<int64_t, int64_t>>& ends) {
        std::vector<vae::Range> wanted;
        wanted.reserve(ends.size());
        for (const auto& [start, end] : ends) wanted.push_back({start, end - start});
        return vae::fetch_rows(group, input, wanted);
      },
      Blocks());
  module.def("gather_rows", &vae::gather_rows, Blocks());
  module.def(
      "convolve",
      [](const Group& group, const vae::SplitRows& input, const at::Tensor& weight,
         const Weight& bias, Numbers stride, Numbers padding, Numbers dilation, int64_t groups) {
        return vae::convolve(group, input, weight, bias.value_or(at::Tensor()),
                             {std::move(stride), std::move(padding), std::move(dilation), groups});
      },
      Blocks());
  module.def("pad_rows", &vae::pad_rows, Blocks());
  module.def(
      "group_norm",
      [](const Group& group, const at::Tensor& input, int64_t positions, int64_t groups,
         const Weight& weight, const Weight& bias, double eps) {
        return vae::group_norm(group, input, positions, groups, weight.value_or(at::Tensor()),
                               bias.value_or(at::Tensor()), eps);
      },
      Blocks());
  module.def("contract", &vae::contract, Blocks());

  module.def("fingerprint", &vae::fingerprint, Blocks());
  module.def("fingerprint_values", &vae::fingerprint_values, Blocks());
  module.def("band_starts", [](int64_t height, int ranks) {
    Numbers starts;
    for (const vae::Range band : vae::plan_bands(height, ranks)) starts.push_back(band.start);
    return starts;
  });
  module.def("assign_by_cost", &vae::assign_by_cost);
  module.def("tiling_by_overlap", &vae::tiling_by_overlap);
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
  module.def(
      "run_shared",
      [](const Group& group, const std::string& how, const at::Tensor& input,
         const vae::Sharing& sharing, const std::function<Weight(Group)>& work) {
        return vae::run_shared(group, how, input, sharing, [&](const Group& workers) {
          return work(workers).value_or(at::Tensor());
        });
      },
      Blocks());
  module.def(
      "run_queued",
      [](const Group& group, c10::Device device, const std::function<void()>& body) {
        group.run_queued(to_device(device), body);
      },
      Blocks());
  module.def("decode_locally", &vae::decode_locally, Blocks());
}

}  // namespace towline::python
