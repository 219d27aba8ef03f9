#include <algorithm>

#include <towline/common/error.hpp>
#include <towline/storage/layout/recipe.hpp>

namespace towline {
namespace {

Excerpt::Narrow narrowing(const Excerpt::Split& split, const Dims& shape) {
  if (split.rank < 0 || split.rank >= split.ranks) {
    throw InvalidArgumentError("there is no rank ", split.rank, " among ", split.ranks);
  }
  const int64_t size = shape[checked_dim(split.dim, shape)];
  const int64_t units = split.heads.value_or(size);
  if (split.heads && (units < 1 || size % units != 0)) {
    throw MismatchError("its size ", size, " along dim ", split.dim, " is not ", units,
                        " equal heads");
  }
  const int64_t unit = split.heads ? size / units : 1;
  if (split.heads && units < split.ranks) {
    if (split.ranks % units != 0) {
      throw MismatchError("its ", units, " heads cannot be shared evenly by ", split.ranks,
                          " ranks");
    }
    return {split.dim, split.rank / (split.ranks / units) * unit, unit};
  }
  const int64_t each = units / split.ranks + (units % split.ranks == 0 ? 0 : 1);
  const int64_t first = std::min(units, split.rank * each);
  return {split.dim, first * unit, std::min(each, units - first) * unit};
}

void apply_cut(View& view, const Excerpt::Narrow& narrow) {
  const size_t dim = checked_dim(narrow.dim, view.shape);
  if (narrow.start < 0 || narrow.length < 0 || narrow.length > view.shape[dim] - narrow.start) {
    throw MismatchError("its shape ", format_dims(view.shape), " has no ", narrow.length,
                        " indices from ", narrow.start, " along dim ", narrow.dim);
  }
  view.offset += narrow.start * view.strides[dim] * view.dtype.size();
  view.shape[dim] = narrow.length;
}

void apply_cut(View& view, const Excerpt::Split& split) {
  apply_cut(view, narrowing(split, view.shape));
}

void apply_cut(View& view, const Excerpt::Select& select) {
  const auto dim = static_cast<int64_t>(checked_dim(select.dim, view.shape));
  const int64_t size = view.shape[dim];
  if (select.index < -size || select.index >= size) {
    throw MismatchError("its shape ", format_dims(view.shape), " has no index ", select.index,
                        " along dim ", select.dim);
  }
  apply_cut(view, Excerpt::Narrow{dim, select.index < 0 ? select.index + size : select.index, 1});
  view.shape.erase(view.shape.begin() + dim);
  view.strides.erase(view.strides.begin() + dim);
}

void apply_cut(View& view, const Excerpt::Strided& strided) {
  const Region whole = view.region();
  const uint64_t width = view.dtype.size();
  const bool starts_inside = static_cast<uint64_t>(strided.offset) <= whole.size / width;
  if (starts_inside) {
    view = {view.dtype, strided.shape, strided.strides, view.offset + strided.offset * width};
    view.validate();
  }
  if (!starts_inside || view.region().end() > whole.end()) {
    throw MismatchError("a view of shape ", format_dims(strided.shape), " does not lie within it");
  }
}

}  // namespace

void Position::check(const Dims& shape) const {
  bool fits = origin.size() == shape.size() && whole.size() == shape.size();
  for (size_t dim = 0; fits && dim < shape.size(); ++dim) {
    fits = origin[dim] >= 0 && origin[dim] <= whole[dim] && shape[dim] <= whole[dim] - origin[dim];
  }
  if (!fits) {
    throw MismatchError("a shard of shape ", format_dims(shape), " at ", format_dims(origin),
                        " does not lie within ", format_dims(whole));
  }
}

View Excerpt::of(View whole) const {
  const Status status = attempt([&] {
    for (const Cut& cut : cuts) std::visit([&](const auto& kind) { apply_cut(whole, kind); }, cut);
  });
  if (!status.ok()) status.within(text("the source's ", quote(name))).check();
  return whole;
}

Recipes::Recipes(std::initializer_list<Entry> entries) {
  for (const auto& [name, recipe] : entries) (*this)[name] = recipe;
}

Recipe& Recipes::operator[](const std::string& name) {
  const auto [found, added] = by_name_.try_emplace(name, entries_.size());
  if (added) entries_.emplace_back(name, Recipe());
  return entries_[found->second].second;
}

const Recipes::Entry* Recipes::find(const std::string& name, size_t likely) const {
  if (likely < entries_.size() && entries_[likely].first == name) return &entries_[likely];
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? nullptr : &entries_[found->second];
}

const Layout::Entry* find_ingredient(const Layout& source, const std::string& name,
                                     const Recipes& recipes) {
  const Recipes::Entry* found = recipes.find(name);
  const bool renamed = found != nullptr && !found->second.parts.empty();
  return source.find(renamed ? found->second.parts.front().first_name() : name);
}

}  // namespace towline
