#include <deque>

#include <towline/engine/kv/cache.hpp>
#include <towline/engine/kv/page_map.hpp>

#include "support/backend_test.hpp"
#include "support/data_hold.hpp"
#include "support/dice.hpp"
#include "support/paged.hpp"

namespace towline::test {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

struct KvSide : Paged {
  KvSide(const Agent& agent, Spec spec)
      : Paged(std::move(spec)), cache(agent, tensors(), options()) {}

  /// Writes the request's pages, and offers them.
  KvOffer offer(uint64_t request, const Dims& pages, int64_t tokens,
                KvOfferOptions how = {}) const {
    write(request, {pages, 0, tokens});
    return cache.offer(pages, tokens, how);
  }

  KvCache cache;
};

class Handoffs : public BackendTest, protected Dice {
 protected:
  void SetUp() override {
    BackendTest::SetUp();
    if (IsSkipped() || HasFailure()) return;
    agents_ = {Agent(options()), Agent(options())};
  }

  const Agent& prefiller() const { return agents_[0]; }
  const Agent& decoder() const { return agents_[1]; }

  const Dims theirs_{9, 2, 17};
  const Dims ours_{4, 20, 0};

 private:
  std::vector<Agent> agents_;
};

TEST(PageMap, ReadsTheSourcesPagesInTheirOwnOrder) {
  const Paged cache({.layout = "phtd"});
  const auto geometry = kv::Geometry::of(cache.tensors().layout(), {.layout = "phtd"});
  const auto place = kv::CachePlace::of(geometry, {});
  const Dims theirs{9, 2, 17};
  const Dims ours{4, 20, 0};
  const Plan plan =
      kv::PageMap({geometry, place, theirs}, {geometry, place, ours}, {{4, place.heads(4)}}, 0, 12)
          .plan(0);
  const uint64_t page = plan.nbytes() / 3;
  EXPECT_THAT(plan.runs(), ElementsAre(towline::Run{2 * page, 20 * page, page},
                                       towline::Run{9 * page, 4 * page, page},
                                       towline::Run{17 * page, 0, page}));
}

TEST_P(Handoffs, AnyRanksPageSizeAndLayoutReachAnyOther) {
  const std::array layouts{"kpthd", "pkthd", "kphtd", "ptkhd", "phtd", "pkhdt"};
  const std::array page_sizes{1, 3, 4, 16};
  const std::array rank_counts{1, 2, 4, 8};
  for (int round = 0; round < (in_guest() ? 1 : std::max(3, repeats(12))); ++round) {
    const int64_t tokens = 1 + below(24);
    const int64_t start = below(2) * below(tokens);
    const auto make_ranks = [&](const Agent& agent) {
      Paged::Spec spec{.layout = layouts.at(below(6)), .page_size = page_sizes.at(below(4))};
      spec.ranks = rank_counts.at(below(in_guest() ? 2 : 4));
      std::deque<KvSide> ranks;
      for (; spec.rank < spec.ranks; ++spec.rank) ranks.emplace_back(agent, spec);
      return ranks;
    };
    const std::deque<KvSide> prefill = make_ranks(prefiller());
    const std::deque<KvSide> decode = make_ranks(decoder());
    SCOPED_TRACE(text(prefill.size(), ' ', prefill[0].spec().layout, " to ", decode.size(), ' ',
                      decode[0].spec().layout, ", tokens ", start, " to ", tokens));

    std::vector<KvOffer> offers;
    std::vector<std::string> tickets;
    tickets.reserve(prefill.size());
    for (const KvSide& rank : prefill) {
      tickets.push_back(offers.emplace_back(rank.offer(round, shuffled(24), tokens)).ticket());
    }
    for (const KvSide& rank : decode) {
      EXPECT_FALSE(std::ranges::all_of(offers, &Event::done)) << "a rank has yet to pull";
      const Dims pages = shuffled(24);
      std::ranges::shuffle(tickets, random_);
      const KvPull pull = rank.cache.pull(tickets, pages, {.start = start});
      pull.wait();
      EXPECT_THAT(pull.failed_pages(), IsEmpty());
      EXPECT_TRUE(rank.holds_only(round, {pages, start, tokens}));
    }
    for (const KvOffer& offer : offers) offer.wait(0s);
  }
}

TEST_P(Handoffs, EachLayerArrivesWhenItIsAnnouncedAndNoSooner) {
  const KvSide prefill(prefiller(), {});
  const KvSide decode(decoder(), {});
  const KvOffer offer = prefill.cache.offer(theirs_, 10, {.layerwise = true});
  const KvPull pull = decode.cache.pull({offer.ticket()}, ours_);
  for (int64_t layer = 0; layer < 3; ++layer) {
    const Event produced;
    offer.announce(layer, produced);
    EXPECT_ERROR(pull.layer(layer).wait(30ms), TimeoutError, "");
    EXPECT_FALSE(offer.done());
    prefill.write(7, {theirs_, 0, 10, layer, layer + 1});
    produced.set();
    pull.layer(layer).wait();
    EXPECT_TRUE(decode.holds_only(7, {ours_, 0, 10, 0, layer + 1}));
  }
  pull.wait();
  offer.wait();
}

TEST_P(Handoffs, APullWaitsForItsOfferAndForItsGate) {
  const KvSide prefill(prefiller(), {});
  const KvSide decode(decoder(), {});
  const Event gate;
  const std::string ticket = KvCache::ticket(prefill.cache.origin(), 5);
  const KvPull pull = decode.cache.pull({ticket}, ours_, {.tokens = 9, .after = gate});
  const KvPull passed_over = decode.cache.pull({KvCache::ticket(prefill.cache.origin(), 4)}, {1});
  EXPECT_ERROR(pull.wait(50ms), TimeoutError, "");
  EXPECT_EQ(prefill.offer(1, theirs_, 10, {.number = 5}).ticket(), ticket);
  EXPECT_ERROR(passed_over.wait(), RevokedError, "the offer has ended");
  EXPECT_ERROR(pull.wait(50ms), TimeoutError, "");
  EXPECT_TRUE(decode.is_blank(ours_));
  gate.set();
  pull.wait();
  EXPECT_TRUE(decode.holds_only(1, {ours_, 0, 9}));
  EXPECT_ERROR(prefill.cache.offer({}, 0, {.number = 5}), InvalidArgumentError, "above 5");
}

TEST_P(Handoffs, PagesComeBackHoweverTheOfferEnds) {
  const KvSide prefill(prefiller(), {});
  const KvSide decode(decoder(), {});

  const KvOffer unreached =
      prefill.offer(1, theirs_, 10, {.lease = Duration::max(), .layerwise = true});
  decode.cache.pull({unreached.ticket()}, ours_).cancel();  // The pull is cancelled while it dials.
  EXPECT_ERROR(unreached.wait(), CancelledError, "reader gave up");

  const KvOffer declined = prefill.offer(1, theirs_, 10, {.layerwise = true});
  decode.cache.pull({declined.ticket()}, {}, {.tokens = 0}).wait();
  declined.wait(0s);

  const KvOffer kept = prefill.offer(2, theirs_, 10);
  const KvOffer lapsed = prefill.offer(2, theirs_, 10, {.lease = 20ms});
  EXPECT_ERROR(lapsed.wait(), TimeoutError, "lease of 0.02 s has lapsed");
  const KvPull late = decode.cache.pull({lapsed.ticket()}, ours_, {.start = 5, .tokens = 10});
  EXPECT_ERROR(late.wait(), RevokedError, "its lease lapsed");
  EXPECT_THAT(late.failed_pages(), ElementsAre(20, 0));
  EXPECT_TRUE(decode.is_blank(ours_));
  EXPECT_FALSE(kept.done());

  const KvOffer slow = prefill.offer(3, theirs_, 10, {.layerwise = true});
  slow.announce(0);
  const KvPull stopped = decode.cache.pull({slow.ticket()}, ours_);
  stopped.layer(0).wait();
  EXPECT_THAT(stopped.failed_pages(), IsEmpty());
  Dims as_the_layer_fails;
  stopped.layer(1).on_end(
      [&](const Status& /*why*/) { as_the_layer_fails = stopped.failed_pages(); });
  stopped.cancel();
  EXPECT_EQ(as_the_layer_fails, ours_);
  EXPECT_ERROR(stopped.layer(1).wait(), CancelledError, "it was cancelled");
  EXPECT_ERROR(slow.wait(), CancelledError, "reader gave up");

  const KvOffer slower = prefill.offer(4, theirs_, 10, {.layerwise = true});
  EXPECT_ERROR(decode.cache.pull({slower.ticket()}, ours_, {.timeout = 50ms}).wait(), TimeoutError,
               "did not finish within");
  EXPECT_ERROR(slower.wait(), TimeoutError, "reader gave up");

  const KvOffer orphaned = prefill.offer(5, theirs_, 10, {.layerwise = true});
  orphaned.announce(0);
  const KvPull cut = decode.cache.pull({orphaned.ticket()}, ours_);
  cut.layer(0).wait();
  decoder().close();
  EXPECT_ERROR(orphaned.wait(), ConnectionError, "reader has gone");
  EXPECT_ERROR(cut.wait(), Error, "cannot pull");

  prefill.cache.close();
  EXPECT_ERROR(kept.wait(0s), CancelledError, "cache was closed");
  EXPECT_ERROR(prefill.cache.offer(theirs_, 1), CancelledError, "cache was closed");
}

TEST_P(Handoffs, AReaderLearnsThatPrefillHasGivenUp) {
  const KvSide prefill(prefiller(), {});
  const KvSide decode(decoder(), {});
  const auto midway = [&](const std::function<void(const KvOffer&)>& give_up) {
    const KvOffer offer = prefill.offer(1, theirs_, 10, {.layerwise = true});
    offer.announce(0);
    KvPull pull = decode.cache.pull({offer.ticket()}, ours_);
    pull.layer(0).wait();
    give_up(offer);
    return pull;
  };
  EXPECT_ERROR(midway(&KvOffer::cancel).wait(), RevokedError, "cancelled");
  const Event broken;
  broken.set({Code::kResource, "the kernel failed"});
  EXPECT_ERROR(midway([&](const KvOffer& offer) { offer.announce(1, broken); }).wait(),
               RevokedError, "");
  const KvPull closed = midway([&](const KvOffer&) { decode.cache.close(); });
  EXPECT_ERROR(closed.wait(0s), CancelledError, "cache was closed");
  EXPECT_EQ(closed.failed_pages(), ours_);
  EXPECT_TRUE(decode.holds_only(1, {ours_, 0, 10, 0, 1}));
}

TEST_P(Handoffs, AMismatchIsNamedBeforeAByteMoves) {
  const KvSide prefill(prefiller(), {});
  const auto refusal = [&](const Paged::Spec& spec, const Dims& pages, const KvPullOptions& how) {
    const KvSide decode(decoder(), spec);
    const KvOffer offer = prefill.offer(1, theirs_, 10);
    const Status outcome = decode.cache.pull({offer.ticket()}, pages, how).outcome();
    EXPECT_TRUE(decode.is_blank(pages));
    EXPECT_EQ(offer.outcome().code(), outcome.code());
    outcome.check();
  };
  EXPECT_ERROR(refusal({.layers = 2}, ours_, {}), MismatchError, "layers is 3 there and 2 here");
  EXPECT_ERROR(refusal({.head_size = 4}, ours_, {}), MismatchError, "head size is 8 there and 4");
  EXPECT_ERROR(refusal({}, ours_, {.tokens = 11}), MismatchError, "has 10 tokens, and 11");
  EXPECT_ERROR(refusal({}, {1, 2}, {}), InvalidArgumentError, "take 3 pages of 4, and 2 were");
}

ON_EVERY_BACKEND(Handoffs);
ON_DEVICES(Handoffs, "shm_simulated", "tcp_simulated", "shm_standin");

/// A fixture for pulls whose reads have begun and are held up.
class HeldHandoffs : public BackendTest {
 protected:
  struct Scene {
    Agent owner{DataHold::holdable(options())};
    Agent reader = without_ptrace([] { return Agent(DataHold::holdable(options())); });
    KvSide prefill{owner, {.head_size = 1024}};
    KvSide decode{reader, prefill.spec()};
    DataHold data{backend(), owner.address()};
    const Dims pages{3, 1, 8, 5};

    KvPull pull(const KvOffer& offer) const {
      std::string ticket = offer.ticket();
      ticket.replace(ticket.find(owner.address()), owner.address().size(), data.address());
      return without_ptrace([&] { return decode.cache.pull({ticket}, pages); });
    }

    /// Starts a pull, and returns once layer 0 has arrived and the others have been asked for.
    KvPull hold_up(const KvOffer& offer) {
      offer.announce(0);
      KvPull held = pull(offer);
      held.layer(0).wait();
      data.hold();
      offer.announce(1);
      offer.announce(2);
      EXPECT_ERROR(held.layer(1).wait(in_guest() ? 1s : 100ms), TimeoutError, "");
      return held;
    }
  };
};

TEST_P(HeldHandoffs, AReaderKeepsNothingOfTheNextRequest) {
  Scene scene;
  const KvOffer offer = scene.prefill.offer(1, scene.pages, 16, {.layerwise = true});
  const KvPull pull = scene.hold_up(offer);
  offer.cancel();
  scene.prefill.write(2, {scene.pages, 0, 16});
  scene.data.release();
  EXPECT_ERROR(pull.wait(), RevokedError, "");
  EXPECT_EQ(pull.failed_pages(), scene.pages);
  EXPECT_TRUE(scene.decode.holds(1, {scene.pages, 0, 16, 0, 1}));
  const Paged::Tally rest = scene.decode.tally(1, {scene.pages, 0, 16, 1});
  EXPECT_EQ(rest.foreign, 0);
  EXPECT_GT(rest.zero, 0);
}

TEST_P(HeldHandoffs, NoLateByteLandsAfterACancel) {
  Scene scene;
  const KvPull pull = scene.hold_up(scene.prefill.offer(1, scene.pages, 16, {.layerwise = true}));
  const std::jthread releaser([&] {
    std::this_thread::sleep_for(100ms);
    scene.data.release();
  });
  pull.cancel();
  scene.decode.blank(scene.pages);
  std::this_thread::sleep_for(in_guest() ? 2s : 300ms);
  EXPECT_TRUE(scene.decode.is_blank(scene.pages));
}

INSTANTIATE_TEST_SUITE_P(, HeldHandoffs, ::testing::Values("tcp", "ucx", "verbs", "libfabric"),
                         name_of_backend);

class HandoffStreams : public SimulatedTest {};

TEST_F(HandoffStreams, BothSidesWaitForTheWorkThatTheirStreamHas) {
  const Agent agent(options_for("shm"));
  const KvSide prefill(agent, {});
  const KvSide decode(agent, {});
  const Dims pages{2, 7};
  prefill.write(1, {pages, 0, 8});
  const auto stream = std::make_shared<HostStream>(device());
  for (const bool at_prefill : {true, false}) {
    decode.blank(pages);
    const StreamHold kernel(*stream);
    HostDevice::use(at_prefill ? stream : nullptr);
    const KvOffer offer = prefill.cache.offer(pages, 8);
    HostDevice::use(at_prefill ? nullptr : stream);
    const KvPull pull = decode.cache.pull({offer.ticket()}, pages);
    HostDevice::use(nullptr);
    EXPECT_ERROR(pull.layer(0).wait(100ms), TimeoutError, "");
    EXPECT_TRUE(decode.is_blank(pages));
    kernel.release();
    pull.wait();
    EXPECT_TRUE(decode.holds_only(1, {pages, 0, 8}));
  }
}

TEST(KvCaches, NameWhatIsWrongWithTheirArguments) {
  const Agent agent(options_for("tcp"));
  const KvSide side(agent, {.ranks = 2});
  const auto with = [&](const KvCacheOptions& options) { KvCache(agent, side.tensors(), options); };
  EXPECT_ERROR(with({.layout = "kpthh"}), InvalidArgumentError, "'kpthh' does not");
  EXPECT_ERROR(with({.layout = "pthd"}), InvalidArgumentError, "of shape [2, 24, 4, 2, 8]");
  EXPECT_ERROR(with({.tensors_per_layer = 2}), InvalidArgumentError, "as many tensors");
  EXPECT_ERROR(with({.rank = 1}), InvalidArgumentError, "no rank 1 among 1");
  EXPECT_ERROR(with({.heads = 3}), InvalidArgumentError, "has 3 of 3 heads, and its cache has 2");

  EXPECT_ERROR(side.cache.offer({1}, 5), InvalidArgumentError, "5 tokens take 2 pages");
  EXPECT_ERROR(side.cache.offer({24}, 1), InvalidArgumentError, "page 24 is outside");
  const KvOffer offer = side.cache.offer({1}, 4, {.layerwise = true});
  const std::string& ticket = offer.ticket();
  EXPECT_ERROR(offer.announce(3), InvalidArgumentError, "no layer 3 among 3");
  EXPECT_ERROR(side.cache.pull({ticket}, {3, 3}), InvalidArgumentError,
               "page 3 of the destination");
  EXPECT_ERROR(side.cache.pull({ticket}, {3}, {.start = 5}), InvalidArgumentError, "token 5 of 4");
  EXPECT_ERROR(side.cache.pull({ticket}, {3}), MismatchError, "no ticket has head 2 of 4");
  EXPECT_ERROR(side.cache.pull({ticket, side.cache.offer({2}, 4).ticket()}, {3}),
               InvalidArgumentError, "two tickets are from one cache");
  EXPECT_ERROR(side.cache.pull({ticket + 'x'}, {3}), FormatError, "is not a ticket");
  EXPECT_ERROR(side.cache.pull({"towline-kv 9 ?"}, {3}), MismatchError, "of version 9");
  EXPECT_ERROR(KvSide(agent, {.heads = 2}).cache.pull({ticket}, {3}), MismatchError,
               "heads is 4 in the ticket and 2 here");
  EXPECT_FALSE(offer.done());

  const KvSide dialer(Agent({.listen = "", .token = "test"}), {});
  EXPECT_ERROR(dialer.cache.offer({1}, 1), InvalidArgumentError, "does not listen");
}

TEST(KvCaches, ATicketIsNotTakenForOneOfALaterProcess) {
  AgentOptions options = options_for("tcp");
  const KvSide decode(Agent(options), {});
  const Agent first(options);
  const std::string stale = KvSide(first, {}).offer(1, {0}, 4).ticket();
  options.listen = first.address();
  first.close();
  const KvSide restarted(Agent(options), {});
  const KvOffer offer = restarted.offer(2, {0}, 4);
  EXPECT_ERROR(decode.cache.pull({stale}, {0}).wait(), RevokedError,
               "cache that made the offer has gone");
  EXPECT_FALSE(offer.done());
}

}  // namespace
}  // namespace towline::test
