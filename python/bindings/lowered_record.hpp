#pragma once

#include <towline/engine/model/formula.hpp>

namespace towline::python {

/// How a model's tensors are made from a source's. Those that have no entry take their namesakes.
struct LoweredRecord {
  Recipes recipes;
  Formulas formulas;
};

}  // namespace towline::python
