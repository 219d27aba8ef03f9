#include <algorithm>
#include <set>

#include <towline/common/codec.hpp>
#include <towline/engine/kv/geometry.hpp>
#include <towline/storage/layout/recipe.hpp>

namespace towline::kv {
namespace {

constexpr std::string_view kCanonical = "pthd";

struct EncodedGeometry {
  uint64_t parts = 0;
  std::string_view layout;
  Trailing<int64_t> total_heads;
};

void check_order(std::string_view order) {
  const auto times = [&](char letter) { return std::ranges::count(order, letter); };
  if (times('p') != 1 || times('t') != 1 || times('d') != 1 || times('k') > 1 || times('h') > 1 ||
      order.find_first_not_of("kpthd") != std::string_view::npos) {
    throw InvalidArgumentError(
        "a cache's layout has the letters p, t and d, and may have k and h, ", "each once; ",
        quote(order), " does not");
  }
}

/// Returns the parts of one tensor, each with its dimensions in canonical order.
std::vector<View> parts_of(const View& tensor, std::string_view order) {
  View part{tensor.dtype, {}, {}, tensor.offset};
  for (const char letter : kCanonical) {
    const size_t dim = order.find(letter);
    part.shape.push_back(dim == std::string_view::npos ? 1 : tensor.shape[dim]);
    part.strides.push_back(dim == std::string_view::npos ? 0 : tensor.strides[dim]);
  }
  const size_t dim = order.find('k');
  if (dim == std::string_view::npos) return {part};
  std::vector<View> parts;
  for (int64_t index = 0; index < tensor.shape[dim]; ++index) {
    parts.push_back(part);
    part.offset += tensor.strides[dim] * tensor.dtype.size();
  }
  return parts;
}

/// Returns the model's number of heads in each of these parts, which `each` at a time are a tensor.
Dims total_heads_of(std::span<const Layout::Entry> parts, size_t each,
                    const KvCacheOptions& options) {
  const Dims& listed = options.heads_by_tensor;
  if (!listed.empty() && listed.size() * each != parts.size()) {
    throw InvalidArgumentError("`heads` lists ", listed.size(), " numbers for ",
                               parts.size() / each, " tensors");
  }
  const auto heads_of = [](const Layout::Entry& part) { return part.view.shape[2]; };
  // Without a part that the ranks plainly split, a wrong `ranks` would pass for shared heads.
  const bool may_share = options.ranks > 1 && std::ranges::any_of(parts, [&](const auto& part) {
                           return heads_of(part) > 1;
                         });
  Dims totals;
  for (const Layout::Entry& part : parts) {
    const size_t tensor = totals.size() / each;
    const int64_t own = heads_of(part);
    const std::optional<int64_t> given = listed.empty() ? options.heads : listed[tensor];
    const int64_t total = given.value_or(own * options.ranks);
    const int64_t count = IndexRange::of_rank(options.rank, options.ranks, total).count;
    if (count != own) {
      throw InvalidArgumentError("rank ", options.rank, " of ", options.ranks, " has ", count,
                                 " of ", total, " heads, and its cache has ", own, " in layer ",
                                 tensor / options.tensors_per_layer);
    }
    totals.push_back(!given && own == 1 && may_share ? kUnknownHeads : total);
  }
  return totals;
}

}  // namespace

IndexRange IndexRange::of_rank(int64_t rank, int64_t ranks, int64_t total) {
  const Excerpt excerpt{{}, {Excerpt::Split{0, rank, ranks, total}}};
  const View share = excerpt.of(View::contiguous({}, {total}));
  return {static_cast<int64_t>(share.offset), share.shape[0], total};
}

IndexRange IndexRange::within(const IndexRange& other) const {
  const int64_t start = std::max(first, other.first);
  return {start, std::max<int64_t>(std::min(end(), other.end()) - start, 0), total};
}

Geometry::Geometry(Layout layout, size_t parts, Dims total_heads)
    : layout_(std::make_shared<Layout>(std::move(layout))),
      parts_(parts),
      total_heads_(std::move(total_heads)) {
  const auto& entries = layout_->entries();
  if (entries.empty() || parts == 0 || entries.size() % parts != 0 ||
      total_heads_.size() != entries.size()) {
    throw InvalidArgumentError("a cache has one or more layers, each of as many tensors");
  }
  for (size_t index = 0; index < entries.size(); ++index) {
    const Dims& shape = entries[index].view.shape;
    const Dims& first = entries[0].view.shape;
    if (shape.size() != kCanonical.size() || shape[1] == 0) {
      throw InvalidArgumentError("a page of layer ", index / parts, " holds no tokens");
    }
    if (shape[0] != first[0] || shape[1] != first[1]) {
      throw InvalidArgumentError("layer ", index / parts, " has ", shape[0], " pages of ", shape[1],
                                 " tokens, and the first has ", first[0], " of ", first[1]);
    }
  }
}

Geometry Geometry::of(const Layout& tensors, const KvCacheOptions& options) {
  constexpr int64_t kMostRanks = 65536;
  if (options.rank < 0 || options.rank >= options.ranks || options.ranks > kMostRanks) {
    throw InvalidArgumentError("there is no rank ", options.rank, " among ", options.ranks);
  }
  const std::string_view order = options.layout;
  check_order(order);
  std::vector<Layout::Entry> entries;
  size_t each = 0;
  for (const auto& [name, tensor] : tensors.entries()) {
    if (tensor.shape.size() != order.size()) {
      throw InvalidArgumentError("the layout ", quote(order), " does not fit ", quote(name),
                                 ", of shape ", format_dims(tensor.shape));
    }
    if (tensor.may_overlap_itself() ||
        tensor.numel() * tensor.dtype.size() > tensor.region().size) {
      throw InvalidArgumentError("the elements of ", quote(name), " share memory (clone it first)");
    }
    std::vector<View> parts = parts_of(tensor, order);
    if (entries.empty()) each = parts.size();
    if (parts.size() != each) {
      throw InvalidArgumentError(quote(name), " has ", parts.size(), " along k, and not ", each);
    }
    for (View& part : parts) entries.push_back({std::to_string(entries.size()), std::move(part)});
  }
  const size_t parts = each * options.tensors_per_layer;
  Dims totals = parts == 0 ? Dims() : total_heads_of(entries, each, options);
  return {Layout(std::move(entries)), parts, std::move(totals)};
}

std::string Geometry::serialize() const {
  return encode(EncodedGeometry{parts_, layout_->serialize(), total_heads_});
}

Geometry Geometry::parse(std::string_view bytes) {
  const auto [parts, layout, total_heads] = decode<EncodedGeometry>(bytes);
  try {
    return {Layout::parse(layout), parts, total_heads};
  } catch (const InvalidArgumentError& error) {
    throw FormatError("the description of its cache is damaged: ", error.what());
  }
}

std::span<const int64_t> Geometry::pages_of(const Dims& table, int64_t start, int64_t stop) const {
  if (start == stop) return {};
  const int64_t first = start / page_size();
  const int64_t end = (stop - 1) / page_size() + 1;
  if (end > std::ssize(table)) {
    throw InvalidArgumentError(std::to_string(stop), " tokens take ", end, " pages of ",
                               page_size(), ", and ", table.size(), " were given");
  }
  const auto used = std::span(table).subspan(first, end - first);
  for (const int64_t page : used) {
    if (page < 0 || page >= pages()) {
      throw InvalidArgumentError("page ", page, " is outside the cache's ", pages());
    }
  }
  return used;
}

Dims Geometry::head_totals() const {
  const std::set<int64_t> distinct(total_heads_.begin(), total_heads_.end());
  return {distinct.begin(), distinct.end()};
}

}  // namespace towline::kv
