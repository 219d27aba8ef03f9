#pragma once

#include <optional>

#include <towline/storage/layout/layout.hpp>
#include <towline/storage/layout/plan.hpp>
#include <towline/storage/layout/recipe.hpp>

// The planner matches two layouts by tensor name, and returns the Plan that copies one to the
// other. Nearly everything that copies tensors calls it: transfers and the pool's reads through
// PlanCache, and TensorSet, Collective, Copier and the sources directly. It has no shared state,
// and runs on its caller's thread.

namespace towline {

/// Says which layout lists the tensors to copy. The other layout may hold more.
enum class TensorsOf : uint8_t { kDestination, kSource };

/// Selects indices along one dimension of every tensor: row `source[i]` goes to row
/// `destination[i]`. A side without a list takes part with all of its rows, in order.
struct RowSelection {
  std::optional<Dims> source = {};
  std::optional<Dims> destination = {};
  int64_t dim = 0;  ///< Negative values count from the last dimension.
};

/// Throws InvalidArgumentError if a row is listed twice. The message calls the row a `noun`.
void check_distinct(const Dims& rows, std::string_view noun);

/// Plans the copy of each tensor to the tensor of the same name. A lone tensor with an empty name
/// matches any other lone tensor. Strides may differ; dtypes and shapes may not.
///
/// Bytes that several destination tensors share are filled once, through the first of the largest
/// of them that the source has. So the source needs only one name of a tied weight.
///
/// Throws NotFoundError or MismatchError, naming the tensor and the field.
Plan plan_copy(const Layout& source, const Layout& destination,
               TensorsOf wanted = TensorsOf::kDestination, const RowSelection& rows = {});

/// Works like `plan_copy`, except that a tensor of `destination` that has a recipe is made by that
/// recipe. Among tied tensors, one with a recipe is preferred.
Plan plan_reshard(const Layout& source, const Layout& destination, const Recipes& recipes);

}  // namespace towline
