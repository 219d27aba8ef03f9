#include <torch/csrc/utils/pybind.h>

#include <towline/engine/launch.hpp>
#include <towline/storage/tensor/devices.hpp>

#include "bindings.hpp"

namespace towline::python {
namespace {

GroupOptions to_options(const Settings& settings, double timeout, std::optional<c10::Device> nccl) {
  return {to_agent_options(settings), from_seconds(timeout), nccl ? to_device(*nccl) : nullptr};
}

/// A Python exception, as its error code and its message.
using Failure = std::pair<uint8_t, std::string>;

Status to_outcome(const std::optional<Failure>& failure) {
  return failure ? Status(static_cast<Code>(failure->first), failure->second) : Status();
}

}  // namespace

void bind_group(py::module_& module) {
  py::class_<Group>(module, "Group", Handle())
      .def_static(
          "join",
          [](const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
             const Settings& settings, double timeout, std::optional<c10::Device> nccl) {
            return join_group(store, rank, size, to_options(settings, timeout, nccl));
          },
          Blocks())
      .def_static(
          "join_launched",
          [](const Settings& settings, double timeout, std::optional<c10::Device> nccl) {
            return join_launched_group(to_options(settings, timeout, nccl));
          },
          Blocks())
      .def_property_readonly("rank", &Group::rank)
      .def_property_readonly("size", &Group::size)
      .def("route", [](const Group& group, int rank) { return to_str(group.route(rank)); })
      .def("subgroup", &Group::subgroup)
      .def("barrier", &Group::barrier, Blocks())
      .def("broadcast", &Group::broadcast, Blocks())
      .def("gather", &Group::gather, Blocks())
      .def("all_gather", &Group::all_gather, Blocks())
      .def(
          "all_reduce",
          [](const Group& group, const TensorSet& tensors, uint8_t reduction) {
            group.all_reduce(tensors, static_cast<Reduction>(reduction));
          },
          Blocks())
      .def(
          "exchange",
          [](const Group& group, const std::map<int, TensorSet>& send,
             const std::map<int, TensorSet>& receive) { group.exchange(send, receive); },
          Blocks())
      .def(
          "refuse", [](const Group& group, const Failure& why) { group.refuse(to_outcome(why)); },
          Blocks())
      .def("enter_round", &Group::enter_round)
      .def(
          "leave_round",
          [](const Group& group, const std::optional<Failure>& failure) {
            group.leave_round(to_outcome(failure));
          },
          Blocks())
      .def("close", &Group::close, Blocks());
}

}  // namespace towline::python
