// The bytes between a strided tensor's elements are not granted.

#include <towline/storage/layout/packing.hpp>
#include <towline/storage/layout/planner.hpp>
#include <towline/storage/memory/pinned_ring.hpp>
#include <towline/transport/backend/footprint.hpp>

#include "support/dice.hpp"
#include "support/rogue_peer.hpp"

namespace towline::test {
namespace {

/// Returns the first `width` columns of a matrix of bytes.
TensorSet columns_of(const TensorSet& matrix, int64_t width) {
  const View& whole = matrix.layout().entries()[0].view;
  return {std::make_shared<const Layout>(
              std::vector<Layout::Entry>{{"t0", whole.slice({0, 0}, {whole.shape[0], width})}}),
          matrix.memory()};
}

class Footprints : public ::testing::Test, protected Dice {
 protected:
  Layout random_layout() {
    std::vector<Layout::Entry> entries;
    View view;
    for (int64_t count = 1 + below(3); count > 0; --count) {
      // Tensors with the same strides are the ones that can be joined.
      if (entries.empty() || below(2) == 0) {
        view = {DType::named(below(2) == 0 ? "uint8" : "int16"), {}, {}};
        for (int64_t rank = below(4); rank > 0; --rank) {
          view.shape.push_back(1 + below(4));
          view.strides.push_back(below(14));
        }
      }
      view.offset = below(below(4) == 0 ? 500 : 6);
      entries.push_back({text(count), view});
    }
    return Layout(std::move(entries));
  }

  /// Returns, for each byte, whether it belongs to an element or to padding.
  static std::vector<bool> granted_bytes(const Layout& layout) {
    std::vector<bool> granted(layout.nbytes() + 3, false);
    uint64_t end = 0;
    for (const Layout::Extent& extent : layout.extents()) {
      const bool is_padding = end > 0 && extent.region.start - end < kAlignment;
      for (uint64_t at = end; at < extent.region.start; ++at) granted[at] = is_padding;
      end = extent.region.end();
    }
    for (const auto& [name, view] : layout.entries()) {
      for (uint64_t element = 0; element < view.numel(); ++element) {
        uint64_t start = view.offset;
        uint64_t rest = element;
        for (size_t dim = 0; dim < view.shape.size(); rest /= view.shape[dim++]) {
          start += rest % view.shape[dim] * view.strides[dim] * view.dtype.size();
        }
        for (uint64_t at = start; at < start + view.dtype.size(); ++at) granted[at] = true;
      }
    }
    return granted;
  }
};

TEST_F(Footprints, HoldEveryElementAndNoGap) {
  for (int round = 0; round < 3000; ++round) {
    const Layout layout = random_layout();
    const std::vector<bool> granted = granted_bytes(layout);
    const auto footprint = Footprint::of(layout, granted.size());
    Footprint::GapChecker checker(footprint.get());
    std::vector<Region> expected;
    for (uint64_t at = 0; at < granted.size(); ++at) {
      ASSERT_EQ(checker.holds({at, 1}), granted[at]) << "round " << round << ", byte " << at;
      if (granted[at]) append_region(expected, {at, 1});
    }
    if (!footprint) continue;
    ASSERT_EQ(footprint->pieces(granted.size(), 1000), expected);
    for (int question = 0; question < 100; ++question) {
      const Region first{static_cast<uint64_t>(below(std::ssize(granted))),
                         1U + static_cast<uint64_t>(below(3))};
      const uint64_t count = 1 + below(5);
      const uint64_t stride = below(27);
      if (first.end() + (count - 1) * stride > granted.size()) continue;
      bool all = true;
      for (uint64_t step = 0; step < count * first.size; ++step) {
        all = all && granted[first.start + step / first.size * stride + step % first.size];
      }
      ASSERT_EQ(checker.holds(first, count, stride), all) << "round " << round;
    }
  }
}

TEST_F(Footprints, ViewsThatFillEachOthersGapsLeaveNone) {
  const View cache = View::contiguous({}, {1'000'000, 2, 16, 2, 128});
  std::vector<Layout::Entry> parts;
  parts.reserve(4);
  for (int64_t part = 0; part < 4; ++part) {
    parts.push_back(
        {text(part), cache.slice({0, part / 2, 0, part % 2, 0}, {1'000'000, 1, 16, 1, 128})});
  }
  EXPECT_EQ(Footprint::of(Layout(parts), cache.region().size), nullptr);
  EXPECT_EQ(Footprint::of(Layout({{"transposed", {{}, {30, 20}, {1, 30}}}}), 600), nullptr);
  parts.pop_back();
  EXPECT_EQ(Footprint::of(Layout(parts), cache.region().size)->pieces(cache.region().size, 1000),
            std::nullopt);
}

class Gaps : public BackendTest {};

TEST_P(Gaps, AreLeftAloneWhetherTheyAreFewOrMany) {
  const Agent owner(options());
  const Peer peer = Agent(options()).connect(owner.address());
  for (const int64_t rows : {5, 1000}) {
    const TensorSet matrix = shaped({rows, 50}, 1);
    const TensorSet expected = shaped({rows, 50}, 1);
    const Grant grant = owner.expose("w", columns_of(matrix, 20), true);
    const TensorSet local = shaped({rows, 20});
    peer.read("w", local, {.checksum = true}).wait();
    local.copy_to(columns_of(expected, 20));
    EXPECT_TRUE(holds(expected, 1));

    fill(local, 2);
    peer.write("w", local, {.checksum = true}).wait();
    local.copy_to(columns_of(expected, 20));
    EXPECT_TRUE(std::ranges::equal(on_host(matrix).bytes("t0"), on_host(expected).bytes("t0")));
  }
}

TEST_P(Gaps, AreNotReadForTheSakeOfPadding) {
  // Two parts of a row lie as far apart as they do in an arena, with a gap between them.
  const View matrix = View::contiguous({}, {2, 200});
  const Layout layout({{"t0", View::contiguous({}, {10}, 0)},
                       {"t1", View::contiguous({}, {10}, kAlignment)},
                       {"column", matrix.slice({0, 0}, {2, 1})}});
  const TensorSet remote(std::make_shared<const Layout>(layout.entries()),
                         shaped({400}, 1).memory());
  const Agent owner(options());
  const Grant grant = owner.expose("w", remote);
  const Agent reader(options());
  reader.connect(owner.address()).read("w", packed({10, 10})).wait();
  EXPECT_EQ(reader.stats().bytes_read, 20);
}

/// Returns two tensors in `memory`, which has 1000 bytes, with a head before them, a hole between
/// them and a tail after them.
TensorSet far_apart(const TensorSet& memory) {
  return {std::make_shared<const Layout>(
              std::vector<Layout::Entry>{{"t0", View::contiguous({}, {10}, 5)},
                                         {"t1", View::contiguous({}, {10}, 15 + kAlignment)}}),
          memory.memory()};
}

TEST_P(Gaps, BetweenTensorsThatLieFarApartAreNeitherReadNorWritten) {
  const TensorSet remote = far_apart(shaped({1000}, 1));
  const TensorSet local = far_apart(shaped({1000}, 2));
  const Agent owner(options());
  const Grant grant = owner.expose("w", remote, true);
  const Agent initiator(options());
  const Peer peer = initiator.connect(owner.address());
  peer.read("w", local, {.checksum = true}).wait();
  peer.write("w", local, {.checksum = true}).wait();
  EXPECT_EQ(initiator.stats().bytes_read, 20);
  EXPECT_EQ(initiator.stats().bytes_written, 20);
}

TEST_F(Footprints, AStridedTensorLeavesTheRunsOfOthersJoined) {
  const Layout source({{"t0", View::contiguous({}, {10}, 0)},
                       {"t1", View::contiguous({}, {10}, kAlignment)},
                       {"column", {{}, {4}, {100}, 2 * kAlignment}},
                       {"expanded", {{}, {4}, {0}, 4 * kAlignment}}});
  EXPECT_EQ(plan_copy(source, pack_layout(source)).runs().front().size, kAlignment + 10);
}

ON_EVERY_BACKEND(Gaps);
ON_DEVICES(Gaps, "shm_simulated", "tcp_simulated", "verbs_gpudirect");

class GapsAtTheTarget : public SimulatedTest {
 protected:
  Agent owner_{options_for("tcp")};
};

TEST_F(GapsAtTheTarget, AreRefusedToAStreamAndToAChecksum) {
  const TensorSet matrix = on_host(shaped({4, 50}, 1));
  const Grant grant = owner_.expose("w", columns_of(matrix, 20), true);
  for (const sockets::SliceOpcode verb :
       {sockets::SliceOpcode::kRead, sockets::SliceOpcode::kWrite}) {
    RoguePeer rogue(owner_);
    const GrantId id = rogue.open("w");
    EXPECT_EQ(rogue.slice({id, sockets::SliceOpcode::kRead, 0, 0, {50, 20}}, "", 20).size(), 20);
    rogue.say(MessageKind::kAudit, Encoder().put(id).put(uint64_t{0}).put(Region{70, 1}).take());
    EXPECT_THAT(rogue.hear(), ::testing::HasSubstr("outside the grant"));
    const std::string data(verb == sockets::SliceOpcode::kWrite ? 21 : 0, 'x');
    EXPECT_EQ(rogue.slice({id, verb, 0, 0, {50, 21}}, data, 1), "");
    EXPECT_THAT(rogue.hear(), ::testing::HasSubstr("outside the grant"));
  }
  EXPECT_TRUE(holds(matrix, 1));
}

TEST_F(GapsAtTheTarget, IncludeTheHeadTheTailAndALargeHole) {
  const Grant grant = owner_.expose("w", far_apart(on_host(shaped({1000}, 1))));
  for (const uint64_t offset : {4, 15, 270, 281, 999}) {
    RoguePeer rogue(owner_);
    const GrantId id = rogue.open("w");
    EXPECT_EQ(rogue.slice({id, sockets::SliceOpcode::kRead, 0, 0, {271, 10}}, "", 10).size(), 10);
    EXPECT_EQ(rogue.slice({id, sockets::SliceOpcode::kRead, 0, 0, {offset, 1}}, "", 1), "");
    EXPECT_THAT(rogue.hear(), ::testing::HasSubstr("outside the grant"));
  }
}

TEST_F(GapsAtTheTarget, AreRefusedToARingThatServesTheHostAndThenAGpu) {
  const Grant host = owner_.expose("host", columns_of(on_host(shaped({4, 50}, 1)), 20));
  const Grant gpu = owner_.expose("gpu", columns_of(shaped({4, 50}, 2), 20));
  RoguePeer rogue(owner_);
  const std::array ids{rogue.open("host"), rogue.open("gpu")};
  rogue.say(MessageKind::kRing,
            Encoder().put(std::string("tcp")).put(ids[0]).put(kRingBytes).take());
  rogue.hear();
  for (const GrantId id : ids) {
    const auto answer = [&](const towline::Run& run) {
      rogue.say(MessageKind::kStage, Encoder().put(id).put(Direction::kRead).put(run).take());
      return rogue.hear();
    };
    EXPECT_EQ(answer({0, 0, 20, 4, 50, 20}), "");
    EXPECT_THAT(answer({0, 0, 20, 3, 51, 20}),
                ::testing::HasSubstr("outside the grant's elements"));
  }
}

}  // namespace
}  // namespace towline::test
