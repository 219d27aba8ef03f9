#include <algorithm>
#include <array>

#include <towline/storage/tensor/recent_layout.hpp>

namespace towline {
namespace {

template <class Visit>
void each_number(std::string_view name, const View& view, Visit visit) {
  visit(std::ssize(name));
  visit(view.dtype.id());
  visit(std::ssize(view.shape));
  for (size_t dim = 0; dim < view.shape.size(); ++dim) {
    visit(view.shape[dim]);
    visit(view.strides[dim]);
  }
}

}  // namespace

RecentLayout& RecentLayout::for_count(size_t tensors) {
  thread_local std::array<RecentLayout, 7> recent;
  return recent[tensors % recent.size()];
}

RecentLayout::RecentLayout(Layout layout) : layout_(std::make_shared<Layout>(std::move(layout))) {
  for (const auto& [name, view] : layout_->entries()) {
    names_ += name;
    each_number(name, view, [&](int64_t number) { numbers_.push_back(number); });
    offsets_.push_back(view.offset);
  }
}

void RecentLayout::Comparison::next(std::string_view name, const View& view) {
  each_number(name, view, [&](int64_t number) {
    equal_ = equal_ && !numbers_.empty() && numbers_.front() == number;
    if (equal_) numbers_ = numbers_.subspan(1);
  });
  equal_ = equal_ && names_.starts_with(name);
  if (equal_) names_.remove_prefix(name.size());
}

bool RecentLayout::Comparison::is_equal_at(std::span<const uint64_t> offsets) const {
  return equal_ && std::ranges::equal(offsets, offsets_);
}

}  // namespace towline
