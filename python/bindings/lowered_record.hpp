#pragma once

#include <towline/engine/model/formula.hpp>

namespace towline::python {

/// Says how a model's tensors are made from a source's. A tensor with no entry is copied from the
/// source's tensor of the same name. Python builds one for each load, on the thread that loads.
struct LoweredRecord {
  Recipes recipes;
  Formulas formulas;
};

}  // namespace towline::python
