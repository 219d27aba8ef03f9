// These tests draw regions and layouts at random, and check them against the slow and obvious way.
// A failure names its seed. --gtest_random_seed moves the whole range of seeds.

#include <algorithm>
#include <cstring>
#include <numeric>
#include <set>

#include <towline/storage/layout/copy.hpp>
#include <towline/storage/layout/overlap.hpp>
#include <towline/storage/layout/packing.hpp>
#include <towline/storage/layout/planner.hpp>
#include <towline/storage/layout/tensor_set.hpp>
#include <towline/storage/layout/transpose.hpp>
#include <towline/storage/memory/registration_cache.hpp>

#include "support/dice.hpp"
#include "support/expect.hpp"

namespace towline::test {
namespace {

class Properties : public ::testing::Test, protected Dice {
 protected:
  void for_many_seeds(const std::function<void()>& check) {
    const int first = GTEST_FLAG_GET(random_seed);
    for (int seed = first; seed < first + 1000 && !HasFailure(); ++seed) {
      SCOPED_TRACE(text("seed ", seed));
      random_.seed(seed);
      check();
    }
  }

  DType any_dtype() { return DType::named(std::array{"uint8", "float16", "float64"}.at(below(3))); }

  Dims any_shape() {
    Dims shape(below(4));
    for (int64_t& size : shape) size = below(20) == 0 ? 0 : 1 + below(4);
    return shape;
  }

  /// Draws a view that is permuted and has gaps. With `may_expand`, some strides are zero.
  View any_view(DType dtype, const Dims& shape, uint64_t offset, bool may_expand) {
    View view{dtype, shape, Dims(shape.size()), align_up(offset, dtype.size())};
    int64_t stride = 1 + below(2);
    for (const int64_t dim : shuffled(std::ssize(shape))) {
      view.strides[dim] = may_expand && below(6) == 0 ? 0 : stride;
      stride = stride * std::max<int64_t>(shape[dim], 1) + below(2);
    }
    return view;
  }

  TensorSet with_noise(std::vector<Layout::Entry> entries) {
    TensorSet tensors = TensorSet::allocate(Layout(std::move(entries)));
    for (std::byte& byte : bytes_of(tensors)) byte = static_cast<std::byte>(random_());
    return tensors;
  }

  static std::span<std::byte> bytes_of(const TensorSet& tensors) {
    if (tensors.memory().size() == 0) return {};
    return Memory::Locator(tensors.memory()).at(0);
  }

  /// Returns the offset of each of a view's bytes, in row-major order.
  static std::vector<uint64_t> offsets_of(const View& view) {
    std::vector<uint64_t> offsets;
    for (uint64_t element = 0; element < view.numel(); ++element) {
      uint64_t at = 0;
      for (uint64_t rest = element, dim = view.shape.size(); dim-- > 0; rest /= view.shape[dim]) {
        at += rest % view.shape[dim] * view.strides[dim];
      }
      for (uint64_t byte = 0; byte < view.dtype.size(); ++byte) {
        offsets.push_back(view.offset + at * view.dtype.size() + byte);
      }
    }
    return offsets;
  }

  static std::vector<std::byte> values_of(const TensorSet& tensors, const View& view) {
    std::vector<std::byte> values;
    for (const uint64_t offset : offsets_of(view)) values.push_back(bytes_of(tensors)[offset]);
    return values;
  }
};

TEST_F(Properties, MergedRegionsAreTheUnionAndTouchNoCommonPage) {
  for_many_seeds([&] {
    const uint64_t page = below(2) == 0 ? 1 : 16;
    std::vector<Region> regions(below(8));
    std::set<uint64_t> pages;
    for (Region& region : regions) {
      region = {static_cast<uint64_t>(below(400)), static_cast<uint64_t>(below(40))};
      for (uint64_t at = region.start; at < region.end(); ++at) pages.insert(at / page);
    }
    const std::vector<Region> merged = merge_regions(regions, page);
    std::set<uint64_t> covered;
    for (const Region& region : merged) {
      EXPECT_TRUE(covered.empty() || region.start / page > *covered.rbegin() + 1);
      for (uint64_t at = region.start; at < region.end(); ++at) covered.insert(at / page);
    }
    EXPECT_EQ(covered, pages);
    for (const Region& region : regions) {
      EXPECT_TRUE(region.size == 0 || std::ranges::any_of(merged, [&](Region whole) {
                    return whole.contains(region);
                  }));
    }
  });
}

TEST_F(Properties, RegistrationsCoverWhatIsAskedAndNeverOutliveTheirPages) {
  const auto heap = Allocation::create(64 * page_size());
  for_many_seeds([&] {
    constexpr size_t kSlots = 8;
    const uint64_t slot_size = heap->size() / kSlots;
    const uint64_t limit = 1 + below(3 * slot_size) + page_size();
    std::array<std::shared_ptr<Allocation>, kSlots> owners;
    std::array<int, kSlots> lives{};
    // A handle remembers which life of each slot it was made in.
    RegistrationCache cache(
        [&](Region region, Access /*access*/, Device* /*device*/) {
          EXPECT_LE(region.size, limit);
          return std::make_shared<std::array<int, kSlots>>(lives);
        },
        limit);
    for (int step = 0; step < 20; ++step) {
      std::vector<Span> spans;
      for (const int64_t slot : shuffled(kSlots)) {
        if (!owners[slot] || below(6) == 0) {
          owners[slot] =
              std::make_shared<Allocation>(heap->data() + slot * slot_size, slot_size, heap);
          ++lives[slot];
        }
        const uint64_t start = below(slot_size);
        if (below(2) == 0) {
          spans.push_back(
              {owners[slot]->data() + start, 1 + random_() % (slot_size - start), owners[slot]});
        }
      }
      const RegisteredMemory registered = cache.acquire(spans, Access::kRemoteRead);
      for (const Span& span : spans) {
        const size_t slot = (span.data - heap->data()) / slot_size;
        for (uint64_t at = span.region().start; at < span.region().end();) {
          const Registration* part = registered.find(at);
          ASSERT_NE(part, nullptr);
          EXPECT_EQ(static_cast<decltype(lives)*>(part->handle.get())->at(slot), lives[slot]);
          at = part->region.end();
        }
      }
    }
  });
}

TEST_F(Properties, ACopyMovesEachElementAndLeavesTheGapsAlone) {
  for_many_seeds([&] {
    std::vector<Layout::Entry> from;
    std::vector<Layout::Entry> to;
    uint64_t end = 0;
    for (const int64_t name : shuffled(1 + below(4))) {
      const View source = any_view(any_dtype(), any_shape(), below(64), true);
      from.push_back({text(name), source});
      to.push_back({text(name), any_view(source.dtype, source.shape, end, false)});
      end = std::max(end, to.back().view.region().end());
    }
    std::ranges::shuffle(from, random_);
    const TensorSet source = with_noise(from);
    const TensorSet destination = with_noise(to);
    EXPECT_EQ(Layout::parse(source.layout().serialize()).entries(), from);

    std::vector expected(bytes_of(destination).begin(), bytes_of(destination).end());
    for (const auto& [name, view] : to) {
      const std::vector values = values_of(source, source.layout().find(name)->view);
      const std::vector offsets = offsets_of(view);
      for (size_t i = 0; i < values.size(); ++i) expected[offsets[i]] = values[i];
    }
    source.copy_to(destination);
    for (const Layout::Extent& extent : destination.layout().extents()) {
      const auto [start, size] = extent.region;
      EXPECT_EQ(std::memcmp(&bytes_of(destination)[start], &expected[start], size), 0);
    }
  });
}

TEST_F(Properties, ATransposeIsTheSameWhenSplitOrReorderedOrTiled) {
  for_many_seeds([&] {
    Dims shape{1 + below(40), 1 + below(20)};
    if (below(2) == 0) shape = {1 + below(9), 1 + below(18), 1 + below(3), 1 + below(3)};
    const DType dtype =
        DType::named(std::array{"uint8", "float16", "float32", "float64"}.at(below(4)));
    const auto make_view = [&](bool may_expand) {
      const View gapped = any_view(dtype, shape, below(64), may_expand);
      return below(4) == 0 ? gapped : gapped.compacted();
    };
    const TensorSet source = with_noise({{"t", make_view(true)}});
    const TensorSet expected = TensorSet::allocate(Layout({{"t", make_view(false)}}));
    const Plan plan = plan_copy(source.layout(), expected.layout());
    Plan::Cursor cursor(plan);
    copy_pieces(cursor, source.memory(), expected.memory());
    const auto side = static_cast<Plan::Side>(below(2));
    const uint64_t unit = 8 + below(900);

    Plan joined;
    for (const auto& [index, part] : plan.split(side, unit)) {
      for (const towline::Run& run : part.runs()) {
        const bool is_source = side == Plan::Side::kSource;
        const uint64_t start = is_source ? run.source : run.destination;
        const uint64_t stride = is_source ? run.source_stride : run.destination_stride;
        ASSERT_EQ(start / unit, index);
        ASSERT_EQ((start + (run.count - 1) * stride + run.size - 1) / unit, index);
        joined.add(run);
      }
    }
    ASSERT_EQ(joined.nbytes(), plan.nbytes());
    for (const Plan& same : {plan, joined, in_order_of(side, joined)}) {
      const TensorSet into = TensorSet::allocate(expected.shared_layout());
      copy_now(same, source.memory(), into.memory());
      ASSERT_TRUE(std::ranges::equal(bytes_of(into), bytes_of(expected)));
    }

    const TensorSet into = TensorSet::allocate(expected.shared_layout());
    const Memory buffer(Allocation::create(unit));
    std::vector<StridedCopy> tiles;
    StridedCopy::between(source.layout().entries()[0].view, into.layout().entries()[0].view)
        .add_tiles(side, unit, tiles);
    for (const StridedCopy& tile : tiles) {
      ASSERT_LE(tile.nbytes(), unit);
      const auto [in, out] = tile.through_buffer(side, 0);
      copy_strided(in, source.memory(), buffer);
      copy_strided(out, buffer, into.memory());
    }
    ASSERT_TRUE(std::ranges::equal(bytes_of(into), bytes_of(expected)));
  });
}

TEST_F(Properties, ViewsAreGroupedAsComparingEveryPairWould) {
  for_many_seeds([&] {
    const bool in_one_matrix = below(2) == 0;
    std::vector<Layout::Entry> entries;
    for (const int64_t name : shuffled(2 + below(8))) {
      const Dims shape{1 + below(4), 1 + below(3)};
      const View block{DType(), shape, {16, 1 + below(2)}, static_cast<uint64_t>(below(100))};
      entries.push_back(
          {text(name), in_one_matrix ? block : any_view(any_dtype(), shape, below(200), true)});
    }
    std::vector<size_t> all(entries.size());
    std::iota(all.begin(), all.end(), 0);
    std::vector<size_t> labels = all;
    for (const size_t first : all) {
      for (const size_t second : all) {
        if (!share_bytes(entries[first].view, entries[second].view)) continue;
        std::ranges::replace(labels, size_t{labels[first]}, size_t{labels[second]});
      }
    }
    std::map<size_t, std::vector<size_t>> by_label;
    for (const size_t index : all) by_label[labels[index]].push_back(index);
    std::set<std::vector<size_t>> expected;
    for (const auto& [label, group] : by_label) expected.insert(group);
    const auto groups = group_by_overlap(entries, all);
    EXPECT_EQ(std::set(groups.begin(), groups.end()), expected);
  });
}

TEST_F(Properties, RowsGoWhereTheyAreSent) {
  for_many_seeds([&] {
    Dims shape = any_shape();
    const int64_t dim = below(std::ssize(shape) + 1);
    shape.insert(shape.begin() + dim, 6);
    const DType dtype = any_dtype();
    const View from = any_view(dtype, shape, below(64), true);
    const View to = any_view(dtype, shape, below(64), false);
    const TensorSet source = with_noise({{"t", from}});
    const TensorSet destination = with_noise({{"t", to}});
    const auto row = [&](const TensorSet& tensors, const View& view, int64_t index) {
      Dims origin(shape.size());
      Dims one = shape;
      origin[dim] = index;
      one[dim] = 1;
      return values_of(tensors, view.slice(origin, one));
    };
    Dims theirs(below(7));
    for (int64_t& index : theirs) index = below(6);
    Dims mine = shuffled(6);
    mine.resize(theirs.size());
    std::vector<std::vector<std::byte>> expected;
    while (expected.size() < 6) expected.push_back(row(destination, to, std::ssize(expected)));
    for (size_t i = 0; i < mine.size(); ++i) expected[mine[i]] = row(source, from, theirs[i]);

    const Plan plan = plan_copy(source.layout(), destination.layout(), TensorsOf::kDestination,
                                {theirs, mine, dim});
    Plan::Cursor cursor(plan);
    while (!cursor.done()) copy_pieces(cursor, source.memory(), destination.memory(), 1 + below(9));
    for (int64_t index = 0; index < 6; ++index)
      EXPECT_EQ(row(destination, to, index), expected[index]);
  });
}

TEST_F(Properties, PackingKeepsValuesAndExactlyTheAliases) {
  for_many_seeds([&] {
    std::vector<Layout::Entry> entries;
    for (const int64_t name : shuffled(1 + below(5))) {
      entries.push_back({text(name), any_view(any_dtype(), any_shape(), below(300), true)});
    }
    const TensorSet source = with_noise(entries);
    const TensorSet packed = source.packed();
    const auto share = [](const View& first, const View& second) {
      const std::vector mine = offsets_of(first);
      const std::vector theirs = offsets_of(second);
      return std::ranges::find_first_of(mine, theirs) != mine.end();
    };
    for (const auto& [name, view] : entries) {
      const View& placed = packed.layout().find(name)->view;
      EXPECT_EQ(values_of(packed, placed), values_of(source, view));
      EXPECT_EQ(placed.offset % view.dtype.size(), 0);
      for (const auto& [other, other_view] : entries) {
        EXPECT_EQ(share_bytes(view, other_view), share(view, other_view));
        EXPECT_EQ(share(placed, packed.layout().find(other)->view), share(view, other_view));
      }
    }
  });
}

}  // namespace
}  // namespace towline::test
