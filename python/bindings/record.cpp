#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/jit/python/pybind_utils.h>

#include <towline/engine/model/recorded_source.hpp>
#include <towline/engine/model/source_checks.hpp>
#include <towline/engine/reload/options.hpp>
#include <towline/storage/tensor/borrow.hpp>

#include "bindings.hpp"

namespace towline::python {
namespace {

/// Says how a model's tensors are made from a source's. A tensor with no entry is copied from the
/// source's tensor of the same name. Python builds one for each load, on the thread that loads.
struct LoweredRecord {
  Recipes recipes;
  Formulas formulas;
};

void add_step(Formula& formula, const std::string& name, const std::string& overload,
              const py::tuple& arguments, const py::dict& keywords,
              std::vector<at::Tensor> results) {
  const c10::FunctionSchema& schema =
      c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str()).schema();
  const torch::jit::ToIValueAllowNumbersAsTensors numbers_too(true);
  formula.steps.push_back(
      {name, overload,
       torch::jit::createStackForSchema(schema, arguments,
                                        py::reinterpret_borrow<py::kwargs>(keywords), std::nullopt),
       std::move(results)});
}

template <class Kind, class... Fields>
Excerpt with_cut(Excerpt excerpt, Fields... fields) {
  excerpt.cuts.emplace_back(Kind{std::move(fields)...});
  return excerpt;
}

void bind_excerpt(py::module_& module) {
  py::class_<Excerpt>(module, "Excerpt")
      .def(py::init([](std::string name) { return Excerpt{std::move(name)}; }))
      .def_static("join",
                  [](std::vector<Excerpt> parts, int64_t dim, bool stacks) {
                    return Excerpt{{}, {}, std::move(parts), dim, stacks};
                  })
      .def("narrow", with_cut<Excerpt::Narrow, int64_t, int64_t, int64_t>)
      .def("split", with_cut<Excerpt::Split, int64_t, int64_t, int64_t, std::optional<int64_t>>)
      .def("select", with_cut<Excerpt::Select, int64_t, int64_t>)
      .def("strided", with_cut<Excerpt::Strided, int64_t, Dims, Dims>);
}

}  // namespace

void bind_record(py::module_& module) {
  bind_excerpt(module);
  py::class_<Formula, std::shared_ptr<Formula>>(module, "Formula")
      .def(py::init())
      .def("add_input",
           [](Formula& formula, const at::Tensor& variable, const Excerpt& excerpt) {
             formula.inputs.push_back({variable, {{excerpt}}});
           })
      .def("add_step", add_step)
      .def("set_result", [](Formula& formula, const at::Tensor& result, c10::ScalarType dtype) {
        formula.result = result;
        formula.dtype = dtype;
      });
  py::class_<LoweredRecord>(module, "LoweredRecord")
      .def(py::init())
      .def("add_recipe", [](LoweredRecord& record, const std::string& name,
                            const Excerpt& excerpt) { record.recipes[name].parts = {excerpt}; })
      .def("add_formula",
           [](LoweredRecord& record, const std::string& name,
              const std::shared_ptr<Formula>& formula) { record.formulas[name] = formula; })
      .def("load_options",
           [](const LoweredRecord& record) {
             // `LoadRecord` has checked for unused tensors already.
             return LoadOptions{
                 .recipes = record.recipes, .formulas = record.formulas, .strict = false};
           })
      .def("source",
           [](const LoweredRecord& record,
              const std::shared_ptr<Source>& base) -> std::shared_ptr<Source> {
             if (record.recipes.entries().empty() && record.formulas.empty()) return base;
             return std::make_shared<RecordedSource>(base, record.recipes, record.formulas);
           });
  module.def("evaluate", evaluate, Blocks());
  module.def("check_can_fill", [](const Source& source, const NamedTensors& tensors) {
    check_can_fill(source, describe(tensors));
  });
  module.def("check_unused", check_unused);
}

}  // namespace towline::python
