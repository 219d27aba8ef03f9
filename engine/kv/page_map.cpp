#include <algorithm>
#include <cstring>

#include <towline/engine/kv/page_map.hpp>

namespace towline::kv {
namespace {

std::pair<uint64_t, uint64_t> steps_of(const View& view) {
  return {view.strides[0] * view.dtype.size(), view.strides[1] * view.dtype.size()};
}

/// `what` returns the field's name.
void check_same(const auto& what, const auto& there, const auto& here) {
  if (there != here) throw MismatchError(what(), " is ", there, " there and ", here, " here");
}

/// Returns the view of only `wanted`, which are some of the heads that the cache's rank has.
View view_of_heads(const View& whole, const CachePlace& place, const IndexRange& wanted) {
  const IndexRange held = place.heads(wanted.total);
  const Dims& shape = whole.shape;
  return whole.slice({0, 0, wanted.first - held.first, 0},
                     {shape[0], shape[1], wanted.count, shape[3]});
}

}  // namespace

PageMap::PageMap(const CacheSide& from, const CacheSide& to, const HeadsByTotal& heads,
                 int64_t start, int64_t stop)
    : layers_(to.geometry.layers()) {
  check_same([] { return "the number of layers"; }, from.place.layers.total, to.place.layers.total);
  check_same([] { return "the number of parts in a layer, such as K and V,"; },
             from.geometry.parts(), to.geometry.parts());
  if (std::cmp_not_equal(from.geometry.layers(), from.place.layers.count)) {
    throw MismatchError("its cache has other layers than its ticket says");
  }
  map_heads(from, to, heads);
  map_tokens(from, to, start, stop);
}

void PageMap::map_heads(const CacheSide& from, const CacheSide& to, const HeadsByTotal& heads) {
  const IndexRange common = to.place.layers.within(from.place.layers);
  for (int64_t layer = common.first; layer < common.end(); ++layer) {
    const size_t theirs = layer - from.place.layers.first;
    const size_t ours = layer - to.place.layers.first;
    const auto field = [layer](const char* name) {
      return [=] { return text("layer ", layer, "'s ", name); };
    };
    for (size_t part = 0; part < to.geometry.parts(); ++part) {
      const View& there = from.geometry.view(theirs, part);
      const View& here = to.geometry.view(ours, part);
      check_same(field("dtype"), there.dtype.name(), here.dtype.name());
      check_same(field("head size"), there.shape[3], here.shape[3]);
      const int64_t their_total = from.geometry.total_heads(theirs, part);
      const int64_t our_total = to.geometry.total_heads(ours, part);
      if (their_total != kUnknownHeads && our_total != kUnknownHeads) {
        check_same(field("number of KV heads"), their_total, our_total);
      }
      const int64_t total = settle_heads(std::max(their_total, our_total), from.place, to.place);
      if (from.place.heads(total).count != there.shape[2] ||
          to.place.heads(total).count != here.shape[2]) {
        throw MismatchError("layer ", layer, " has ", there.shape[2], " KV heads on each of ",
                            from.place.ranks, " ranks there, and ", here.shape[2], " on each of ",
                            to.place.ranks, " here");
      }
      if (const auto taken = heads.find(total); taken != heads.end()) {
        layers_[ours].push_back({view_of_heads(there, from.place, taken->second),
                                 view_of_heads(here, to.place, taken->second)});
      }
    }
  }
}

void PageMap::map_tokens(const CacheSide& from, const CacheSide& to, int64_t start, int64_t stop) {
  const std::array ends{&from, &to};
  for (const CacheSide* end : ends) end->geometry.pages_of(end->table, start, stop);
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

bool PageMap::empty() const {
  return runs_.empty() || std::ranges::all_of(layers_, std::ranges::empty);
}

Plan PageMap::plan(size_t layer) const {
  const std::vector<PartViews>& parts = layers_[layer];
  const auto steps = [&](size_t part) {
    return std::pair(steps_of(parts[part][0]), steps_of(parts[part][1]));
  };
  Plan plan;
  for (const auto& [length, starts] : runs_) {
    const auto first_run = [tokens = length](const View& whole) {
      return whole.slice({0, 0, 0, 0}, {1, tokens, whole.shape[2], whole.shape[3]});
    };
    // Parts with equal strides are planned together, so that neighbouring keys and values are
    // joined.
    Plan row;
    for (size_t part = 0; part < parts.size(); ++part) {
      const auto& [there, here] = parts[part];
      row.add(first_run(there), first_run(here));
      if (part + 1 < parts.size() && steps(part + 1) == steps(part)) continue;
      const Dims from = starts[0].offsets_in(there);
      const Dims to = starts[1].offsets_in(here);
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
    for (int64_t head = 0; head < view.shape[2]; ++head) {
      for (int64_t value = 0; value < view.shape[3]; value += together) {
        const uint64_t element = page * view.strides[0] + token * view.strides[1] +
                                 head * view.strides[2] + value * view.strides[3];
        locator.each_part(
            {view.offset + element * view.dtype.size(), together * view.dtype.size()},
            [](std::span<std::byte> bytes) { std::memset(bytes.data(), 0, bytes.size()); });
      }
    }
  };
  for (const PartViews& part : layers_[layer]) {
    for (const auto& [length, starts] : runs_) {
      const auto& [pages, tokens] = starts[1];
      for (size_t run = 0; run < pages.size(); ++run) {
        for (int64_t token = tokens[run]; token < tokens[run] + length; ++token) {
          wipe_token(part[1], pages[run], token);
        }
      }
    }
  }
}

}  // namespace towline::kv
