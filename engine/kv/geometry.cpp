#include <algorithm>
#include <cstring>

#include <towline/common/codec.hpp>
#include <towline/engine/kv/geometry.hpp>
#include <towline/storage/layout/recipe.hpp>

namespace towline::kv {
namespace {

constexpr std::string_view kCanonical = "pthd";

struct EncodedGeometry {
  uint64_t parts = 0;
  std::string_view layout;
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

std::pair<uint64_t, uint64_t> steps_of(const View& view) {
  return {view.strides[0] * view.dtype.size(), view.strides[1] * view.dtype.size()};
}

}  // namespace

HeadRange HeadRange::of_rank(int64_t rank, int64_t ranks, int64_t total) {
  const Excerpt excerpt{{}, {Excerpt::Split{0, rank, ranks, total}}};
  const View share = excerpt.of(View::contiguous({}, {total}));
  return {static_cast<int64_t>(share.offset), share.shape[0], total};
}

Geometry::Geometry(Layout layout, size_t parts)
    : layout_(std::make_shared<Layout>(std::move(layout))), parts_(parts) {
  const auto& entries = layout_->entries();
  if (entries.empty() || parts == 0 || entries.size() % parts != 0) {
    throw InvalidArgumentError("a cache has one or more layers, each of as many tensors");
  }
  for (size_t index = 0; index < entries.size(); ++index) {
    const Dims& shape = entries[index].view.shape;
    const Dims& first = entries[0].view.shape;
    if (shape.size() != kCanonical.size() || shape[1] == 0) {
      throw InvalidArgumentError("a page of layer ", index / parts, " holds no tokens");
    }
    if (!std::equal(shape.begin(), shape.end() - 1, first.begin())) {
      throw InvalidArgumentError("layer ", index / parts, " has ", shape[0], " pages of ", shape[1],
                                 " tokens and ", shape[2], " heads, and the first has ", first[0],
                                 ", ", first[1], " and ", first[2]);
    }
  }
}

Geometry Geometry::of(const Layout& tensors, std::string_view order, size_t tensors_per_layer) {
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
  return {Layout(std::move(entries)), each * tensors_per_layer};
}

std::string Geometry::serialize() const {
  return encode(EncodedGeometry{parts_, layout_->serialize()});
}

Geometry Geometry::parse(std::string_view bytes) {
  const auto [parts, layout] = decode<EncodedGeometry>(bytes);
  try {
    return {Layout::parse(layout), parts};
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

void Geometry::check_fillable_from(const Geometry& source) const {
  const auto same = [](const auto& what, const auto& there, const auto& here) {
    if (there != here) throw MismatchError(what(), " is ", there, " there and ", here, " here");
  };
  same([] { return "the number of layers"; }, source.layers(), layers());
  same([] { return "the number of parts in a layer, such as K and V,"; }, source.parts(), parts());
  for (size_t layer = 0; layer < layers(); ++layer) {
    for (size_t part = 0; part < parts(); ++part) {
      const View& there = source.view(layer, part);
      const View& here = view(layer, part);
      same([&] { return text("layer ", layer, "'s dtype"); }, there.dtype.name(),
           here.dtype.name());
      same([&] { return text("layer ", layer, "'s head size"); }, there.shape[3], here.shape[3]);
    }
  }
}

PageMap::PageMap(const CacheSide& from, const CacheSide& to, int64_t heads, int64_t start,
                 int64_t stop)
    : geometries_{from.geometry, to.geometry},
      first_heads_{from.first_head, to.first_head},
      heads_(heads) {
  to.geometry.check_fillable_from(from.geometry);
  const std::array ends{&from, &to};
  for (const CacheSide* end : ends) {
    end->geometry.pages_of(end->table, start, stop);
    if (end->first_head + heads > end->geometry.heads()) {
      throw MismatchError("its cache has fewer heads than its ticket says");
    }
  }
  const auto page_at = [](const CacheSide& end, int64_t token) {
    return end.table[token / end.geometry.page_size()];
  };
  const auto length_at = [&](int64_t token) {
    const auto room = [&](const CacheSide& end) {
      return end.geometry.page_size() - token % end.geometry.page_size();
    };
    return std::min({room(from), room(to), stop - token});
  };
  // The runs are sorted by source page, so that neighbouring pages are pinned or sent as one piece.
  std::vector<std::pair<int64_t, int64_t>> order;
  for (int64_t token = start; token < stop; token += length_at(token)) {
    order.emplace_back(page_at(from, token), token);
  }
  std::ranges::sort(order);
  for (const auto& [source_page, token] : order) {
    std::array<RunStarts, 2>& starts = runs_[length_at(token)];
    for (size_t side = 0; side < ends.size(); ++side) {
      starts.at(side).pages.push_back(page_at(*ends.at(side), token));
      starts.at(side).tokens.push_back(token % ends.at(side)->geometry.page_size());
    }
  }
}

Dims PageMap::RunStarts::offsets_in(const View& view) const {
  const auto [page_step, token_step] = steps_of(view);
  Dims offsets(pages.size());
  for (size_t index = 0; index < offsets.size(); ++index) {
    offsets[index] = static_cast<int64_t>(pages[index] * page_step + tokens[index] * token_step);
  }
  return offsets;
}

Plan PageMap::plan(size_t layer) const {
  const auto view = [&](size_t side, size_t part) -> const View& {
    return geometries_.at(side).view(layer, part);
  };
  const auto steps = [&](size_t part) {
    return std::pair(steps_of(view(0, part)), steps_of(view(1, part)));
  };
  const size_t parts = geometries_[0].parts();
  Plan plan;
  for (const auto& [length, starts] : runs_) {
    const auto first_run = [&, tokens = length](size_t side, size_t part) {
      const View& whole = view(side, part);
      return whole.slice({0, 0, first_heads_.at(side), 0}, {1, tokens, heads_, whole.shape[3]});
    };
    // Parts with equal strides are planned together, so that neighbouring keys and values are
    // joined.
    Plan row;
    for (size_t part = 0; part < parts; ++part) {
      row.add(first_run(0, part), first_run(1, part));
      if (part + 1 < parts && steps(part + 1) == steps(part)) continue;
      const Dims from = starts[0].offsets_in(view(0, part));
      const Dims to = starts[1].offsets_in(view(1, part));
      plan.add_rows(row, from.size(), {from.data(), 1}, {to.data(), 1});
      row = {};
    }
  }
  return plan;
}

void PageMap::wipe(size_t layer, const Memory& destination) const {
  Memory::Locator locator(destination);
  const auto wipe_token = [&](const View& view, int64_t page, int64_t token) {
    const int64_t together = view.strides[3] == 1 ? view.shape[3] : 1;
    for (int64_t head = first_heads_[1]; head < first_heads_[1] + heads_; ++head) {
      for (int64_t value = 0; value < view.shape[3]; value += together) {
        const uint64_t element = page * view.strides[0] + token * view.strides[1] +
                                 head * view.strides[2] + value * view.strides[3];
        locator.each_part(
            {view.offset + element * view.dtype.size(), together * view.dtype.size()},
            [](std::span<std::byte> bytes) { std::memset(bytes.data(), 0, bytes.size()); });
      }
    }
  };
  for (size_t part = 0; part < geometries_[1].parts(); ++part) {
    for (const auto& [length, starts] : runs_) {
      const auto& [pages, tokens] = starts[1];
      for (size_t run = 0; run < pages.size(); ++run) {
        for (int64_t token = tokens[run]; token < tokens[run] + length; ++token) {
          wipe_token(geometries_[1].view(layer, part), pages[run], token);
        }
      }
    }
  }
}

}  // namespace towline::kv
