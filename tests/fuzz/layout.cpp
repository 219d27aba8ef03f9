// This fuzzes a layout as it arrives from a peer, and all that is then done with it.

#include <algorithm>

#include <towline/common/codec.hpp>
#include <towline/storage/layout/packing.hpp>
#include <towline/storage/layout/planner.hpp>

#include "fuzz/target.hpp"

namespace towline::fuzz {
namespace {

void check_bounds(const Plan& plan, const Layout& source, const Layout& destination) {
  for (const Run& run : plan.runs()) {
    const auto end = [&](uint64_t start, uint64_t stride) {
      return __extension__ static_cast<unsigned __int128>(run.count - 1) * stride + start +
             run.size;
    };
    require(end(run.source, run.source_stride) <= source.nbytes(), "a run lies in its source");
    require(end(run.destination, run.destination_stride) <= destination.nbytes(),
            "a run lies in its destination");
  }
}

/// Returns false for huge tensors. Planning takes time for each element, so they would only show
/// the fuzzer's own limits.
bool is_small(const Layout& layout) {
  return std::ranges::all_of(
      layout.entries(), [](const Layout::Entry& entry) { return entry.view.numel() < 20'000; });
}

}  // namespace

void exercise(std::string_view input) {
  std::vector<Layout> layouts;
  accepts([&] {
    for (Decoder in(input); layouts.size() < 2;) {
      const auto bytes = in.get<std::string_view>();
      require(layouts.emplace_back(Layout::parse(bytes)).serialize() == bytes,
              "a layout is written as it was read");
    }
  });
  if (layouts.empty() || !std::ranges::all_of(layouts, is_small)) return;
  const Layout& first = layouts.front();
  const Layout& second = layouts.back();
  accepts([&] {
    const Layout packed = pack_layout(first);
    check_bounds(plan_copy(first, packed), first, packed);
  });
  for (const TensorsOf wanted : {TensorsOf::kDestination, TensorsOf::kSource}) {
    accepts([&] { check_bounds(plan_copy(first, second, wanted), first, second); });
  }
  accepts([&] {
    check_bounds(plan_copy(first, second, TensorsOf::kDestination, {Dims{1, 0}, Dims{0, 1}, -1}),
                 first, second);
  });
}

std::vector<std::string> seeds() {
  const DType half = DType::named("float16");
  const Layout plain({{"w", View::contiguous(half, {4, 8})}, {"b", View::contiguous({}, {3}, 64)}});
  const Layout odd({{"w", {half, {4, 8}, {1, 5}, 16}},
                    {"tied", {half, {4, 8}, {1, 5}, 16}},
                    {"b", {{}, {3}, {0}, 0}},
                    {"empty", View::contiguous(half, {0, 2})}});
  return {encode(plain, plain), encode(odd, plain), encode(plain, odd)};
}

}  // namespace towline::fuzz
