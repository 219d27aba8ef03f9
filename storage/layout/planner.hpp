#pragma once

#include <optional>

#include <towline/storage/layout/layout.hpp>
#include <towline/storage/layout/plan.hpp>
#include <towline/storage/layout/recipe.hpp>

namespace towline {

/// Which layout lists the tensors to copy. The other may hold more.
enum class TensorsOf : uint8_t { kDestination, kSource };

/// Indices along one dimension of every tensor: row `source[i]` goes to row `destination[i]`.
/// A side without a list takes part with all of its rows, in order.
struct RowSelection {
  std::optional<Dims> source = {};
  std::optional<Dims> destination = {};
  int64_t dim = 0;  ///< Negative values count from the last dimension.
};

/// Throws InvalidArgumentError, which calls it a `noun`, for a row that is listed twice.
void check_distinct(const Dims& rows, std::string_view noun);

/// Copies tensors to those of the same name. A lone tensor with an empty name matches any other
/// lone tensor. Strides may differ; dtypes and shapes may not.
///
/// Bytes that several destination tensors share are filled once, through the first of the largest
/// of them that the source has. So the source needs only one name of a tied weight.
///
/// Throws NotFoundError or MismatchError, naming the tensor and the field.
Plan plan_copy(const Layout& source, const Layout& destination,
               TensorsOf wanted = TensorsOf::kDestination, const RowSelection& rows = {});

/// As `plan_copy`, but a tensor of `destination` that has a recipe is made as that says.
/// Of tied tensors, one with a recipe is preferred.
Plan plan_reshard(const Layout& source, const Layout& destination, const Recipes& recipes);

}  // namespace towline
