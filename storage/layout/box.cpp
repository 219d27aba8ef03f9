#include <algorithm>
#include <numeric>

#include <towline/common/error.hpp>
#include <towline/storage/layout/box.hpp>

namespace towline {

TensorBox TensorBox::intersection(const TensorBox& other) const {
  TensorBox common = *this;
  for (size_t dim = 0; dim < origin.size(); ++dim) {
    const int64_t end = std::min(origin[dim] + shape[dim], other.origin[dim] + other.shape[dim]);
    common.origin[dim] = std::max(origin[dim], other.origin[dim]);
    common.shape[dim] = std::max<int64_t>(end - common.origin[dim], 0);
  }
  return common;
}

uint64_t TensorBox::numel() const {
  return std::accumulate(shape.begin(), shape.end(), uint64_t{1}, std::multiplies<uint64_t>());
}

void check_cover(std::span<const TensorBox> boxes, uint64_t numel) {
  std::vector<const TensorBox*> sorted;
  uint64_t covered = 0;
  for (const TensorBox& box : boxes) {
    if (!box.empty()) sorted.push_back(&box);
    covered += box.numel();
  }
  // The boxes are swept along the first dimension that is split, so that each is compared only with
  // those near it.
  const size_t rank = sorted.empty() ? 0 : sorted[0]->origin.size();
  size_t dim = 0;
  const auto is_split = [&](const TensorBox* box) {
    return box->origin[dim] != sorted[0]->origin[dim];
  };
  while (dim < rank && std::ranges::none_of(sorted, is_split)) ++dim;
  if (dim < rank)
    std::ranges::sort(sorted, {}, [&](const TensorBox* box) { return box->origin[dim]; });
  for (auto first = sorted.begin(); first != sorted.end(); ++first) {
    for (auto second = first + 1; second != sorted.end(); ++second) {
      const TensorBox& box = **first;
      if (dim < rank && (*second)->origin[dim] >= box.origin[dim] + box.shape[dim]) break;
      if (const TensorBox twice = box.intersection(**second); !twice.empty()) {
        throw MismatchError("two shards hold the element at ", format_dims(twice.origin));
      }
    }
  }
  if (covered != numel) {
    throw MismatchError("the shards hold ", covered, " of the destination's ", numel, " elements");
  }
}

}  // namespace towline
