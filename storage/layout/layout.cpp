#include <algorithm>
#include <bit>

#include <towline/common/codec.hpp>
#include <towline/storage/layout/layout.hpp>

namespace towline {
namespace {

constexpr uint8_t kFormatVersion = 1;

Layout::Entry parse_entry(Decoder& in) {
  Layout::Entry entry;
  entry.name = in.get<std::string_view>();
  entry.view.dtype = DType::from_id(in.get<uint8_t>());
  entry.view.offset = in.get<uint64_t>();
  for (auto rank = in.get<uint8_t>(); rank > 0; --rank) {
    entry.view.shape.push_back(in.get<int64_t>());
    entry.view.strides.push_back(in.get<int64_t>());
  }
  return entry;
}

}  // namespace

Layout::Layout(std::vector<Entry> entries) : entries_(std::move(entries)) {
  for (const Entry& entry : entries_) {
    const Status valid = attempt([&] { entry.view.validate(); });
    if (!valid.ok()) valid.within(text("tensor ", quote(entry.name))).check();
  }
  index_names();
  find_extents();
  find_gaps();
}

size_t Layout::bucket_of(std::string_view name) const {
  const size_t mask = buckets_.size() - 1;
  size_t bucket = std::hash<std::string_view>{}(name)&mask;
  while (buckets_[bucket] != 0 && entries_[buckets_[bucket] - 1].name != name) {
    bucket = (bucket + 1) & mask;
  }
  return bucket;
}

void Layout::index_names() {
  buckets_.resize(std::bit_ceil(2 * entries_.size() + 1));
  for (size_t index = 0; index < entries_.size(); ++index) {
    size_t& bucket = buckets_[bucket_of(entries_[index].name)];
    if (bucket != 0) {
      throw InvalidArgumentError("two tensors are named ", quote(entries_[index].name));
    }
    bucket = index + 1;
  }
}

void Layout::find_extents() {
  for (size_t index = 0; index < entries_.size(); ++index) {
    if (entries_[index].view.numel() != 0) by_offset_.push_back(index);
  }
  std::ranges::stable_sort(by_offset_, {}, [&](size_t i) { return entries_[i].view.offset; });
  for (const size_t& index : by_offset_) {
    const Region region = entries_[index].view.region();
    if (extents_.empty() || !extents_.back().region.overlaps(region)) {
      extents_.push_back({region, {&index, 1}});
      continue;
    }
    Extent& last = extents_.back();
    last.region.size = std::max(last.region.end(), region.end()) - last.region.start;
    last.entries = {last.entries.data(), last.entries.size() + 1};
  }
}

void Layout::find_gaps() {
  uint64_t end = 0;
  for (const Extent& extent : extents_) {
    if (end + padding_before(extent).size < extent.region.start) {
      gapped_.push_back({end, extent.region.start - end});
    }
    end = extent.region.end();
    const auto is_dense = [&](size_t index) { return entries_[index].view.is_dense(); };
    const auto fills_extent = [&](size_t index) {
      return entries_[index].view.region() == extent.region && is_dense(index);
    };
    if (!std::ranges::all_of(extent.entries, is_dense) &&
        std::ranges::none_of(extent.entries, fills_extent)) {
      gapped_.push_back(extent.region);
    }
  }
}

Region Layout::padding_before(const Extent& extent) const {
  if (&extent == extents_.data()) return {};
  const uint64_t end = std::prev(&extent)->region.end();
  const Region between{end, extent.region.start - end};
  return between.size < kAlignment ? between : Region{};
}

bool Layout::may_have_gap_in(Region region) const {
  const auto next = std::ranges::upper_bound(gapped_, region.start, {}, &Region::end);
  return next != gapped_.end() && next->start < region.end();
}

const Layout::Entry* Layout::find(std::string_view name, size_t likely) const {
  if (likely < entries_.size() && entries_[likely].name == name) return &entries_[likely];
  const size_t found = buckets_[bucket_of(name)];
  return found == 0 ? nullptr : &entries_[found - 1];
}

std::string Layout::serialize() const {
  Encoder out;
  out.put(kFormatVersion).put<uint64_t>(entries_.size());
  for (const auto& [name, view] : entries_) {
    out.put(name).put(view.dtype.id()).put(view.offset);
    out.put(static_cast<uint8_t>(view.shape.size()));
    for (size_t dim = 0; dim < view.shape.size(); ++dim) {
      out.put(view.shape[dim]).put(view.strides[dim]);
    }
  }
  return out.take();
}

Layout Layout::parse(std::string_view bytes) {
  try {
    Decoder in(bytes);
    if (const auto version = in.get<uint8_t>(); version != kFormatVersion) {
      throw FormatError("its format is version ", int{version}, ", not ", int{kFormatVersion});
    }
    std::vector<Entry> entries;
    for (auto count = in.get<uint64_t>(); count > 0; --count) entries.push_back(parse_entry(in));
    if (!in.empty()) throw FormatError("bytes follow its last tensor");
    return Layout(std::move(entries));
  } catch (const Error& error) {
    throw FormatError("the layout is damaged: ", error.what());
  }
}

}  // namespace towline
