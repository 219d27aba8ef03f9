#include <algorithm>
#include <map>
#include <set>

#include <towline/common/error.hpp>
#include <towline/common/units.hpp>
#include <towline/engine/pool/client/based_layout.hpp>

namespace towline::pooling {
namespace {

/// Returns the offsets of the tensors that can be overwritten without changing any other but their
/// ties.
std::set<uint64_t> replaceable_offsets(const Layout& base) {
  std::set<uint64_t> offsets;
  for (const Layout::Extent& extent : base.extents()) {
    const View& first = base.entries()[extent.entries[0]].view;
    const auto is_tied = [&](size_t index) { return base.entries()[index].view == first; };
    const bool fills_extent = first.numel() * first.dtype.size() == extent.region.size;
    if (first.is_dense() && fills_extent && std::ranges::all_of(extent.entries, is_tied)) {
      offsets.insert(first.offset);
    }
  }
  return offsets;
}

}  // namespace

BasedLayout lay_over(const Layout& base, uint64_t base_tensors, const Layout& given) {
  const std::span old = base.entries();
  std::vector<Layout::Entry> entries(old.begin(),
                                     old.begin() + static_cast<ptrdiff_t>(base_tensors));
  std::set<uint64_t> free_places = replaceable_offsets(base);
  uint64_t end = base.nbytes();
  // These map the offset of a given tensor, and that of a replaced one, to the new view.
  std::map<uint64_t, View> placed;
  std::multimap<uint64_t, std::pair<const View*, View>> replaced;
  for (const auto& [name, view] : given.entries()) {
    const Layout::Entry* earlier = base.find(name);
    const size_t index = earlier != nullptr ? earlier - old.data() : entries.size();
    if (earlier != nullptr && index >= base_tensors) {
      throw InvalidArgumentError("the name ", quote(name), " is reserved for the base's files");
    }
    View place = View::contiguous(view.dtype, view.shape);
    if (view.numel() > 0 && placed.contains(view.offset)) {
      place = placed.at(view.offset);
    } else if (view.numel() > 0) {
      const bool fits = earlier != nullptr && earlier->view.dtype == view.dtype &&
                        earlier->view.shape == view.shape &&
                        free_places.erase(earlier->view.offset) > 0;
      place = fits ? earlier->view
                   : View::contiguous(view.dtype, view.shape, align_up(end, kAlignment));
      end = std::max(end, place.region().end());
      placed.emplace(view.offset, place);
    }
    if (earlier == nullptr) entries.push_back({name, place});
    entries[index].view = place;
    if (earlier != nullptr && earlier->view.numel() > 0) {
      replaced.emplace(earlier->view.offset, std::pair(&earlier->view, place));
    }
  }
  for (Layout::Entry& entry : std::span(entries).first(base_tensors)) {
    const auto [first, last] = replaced.equal_range(entry.view.offset);
    const auto twin = std::find_if(
        first, last, [&](const auto& each) { return *each.second.first == entry.view; });
    if (twin != last && given.find(entry.name) == nullptr) entry.view = twin->second.second;
  }
  const uint64_t tensors = entries.size();
  entries.insert(entries.end(), old.begin() + static_cast<ptrdiff_t>(base_tensors), old.end());
  return {Layout(std::move(entries)), tensors};
}

}  // namespace towline::pooling
