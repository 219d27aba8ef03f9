// Each allocation of a KV pull is made to fail in turn, on both sides.

#include "support/allocation_trial.hpp"
#include "support/paged.hpp"

namespace towline::test {
namespace {

class FailedKvAllocations : public AllocationTest {
 protected:
  /// Sweeps the pull's allocations. With `dials`, each pull is its cache's first. With `end_early`,
  /// the offer is cancelled during the pull.
  static void sweep(bool dials, bool end_early) {
    const Agent prefiller(on_one_rail());
    const Agent decoder(on_one_rail());
    const Paged prefill({.layout = "pkthd"});
    const Paged decode({.layout = "pkhdt", .page_size = 3});
    const KvCache offering(prefiller, prefill.tensors(), prefill.options());
    std::optional<KvCache> pulling;
    const Dims theirs{9, 2, 17};
    const Dims ours{4, 20, 0, 7};
    const Paged::Stretch asked{ours, 2, 11};
    // The first offer arms the cache's lease timer, on its own thread. A fault there would end the
    // offer and not the pull, so this pull waits for that thread.
    offering.pull({offering.offer({}, 0).ticket()}, {}).wait();
    uint64_t request = 0;
    uint64_t errors = 0;
    const auto try_once = [&](uint64_t spared, uint64_t count) {
      if (dials || !pulling) pulling.emplace(decoder, decode.tensors(), decode.options());
      // This finds a hang-up that is still on its way, so that the trial starts from a connection.
      while (!dials && pulling->pull({offering.offer({}, 0).ticket()}, {}).outcome().code() ==
                           Code::kConnection) {
      }
      decode.blank(ours);
      prefill.write(++request, {theirs, 0, 11});
      const KvOffer offer = offering.offer(theirs, 11, {.layerwise = end_early});
      std::vector tickets{offer.ticket()};
      Dims pages = ours;
      const Event gate;
      if (end_early) offer.announce(0);
      const auto [faulted, outcome] =
          run_failing(spared, count, nullptr, [&](std::optional<Transfer>& pull) {
            pull = pulling->pull(std::move(tickets), std::move(pages),
                                 {.start = 2, .timeout = 100s, .after = gate});
            gate.set();
            if (end_early) offer.cancel();
          });
      if (outcome.ok()) {
        EXPECT_TRUE(decode.holds_only(request, asked));
      } else {
        ++errors;
        EXPECT_THAT(outcome.code(), ::testing::AnyOf(Code::kResource, Code::kConnection,
                                                     end_early ? Code::kRevoked : Code::kResource))
            << outcome.message();
        // The last layer is confirmed with the pull's end, so nothing of it may be left.
        EXPECT_EQ(decode.tally(request, {ours, 2, 11, 2}).own, 0);
        EXPECT_EQ(decode.tally(request, asked).foreign, 0);
        const Paged::Tally prefix = decode.tally(request, {ours, 0, 2});
        EXPECT_EQ(prefix.own + prefix.zero + prefix.foreign, 0);
      }
      offer.cancel();
      return faulted;
    };
    for_each_fault(try_once, in_guest() ? 7 : 1);
    EXPECT_GT(errors, 0);
  }
};

TEST_P(FailedKvAllocations, EndAPullAndLeaveNothingUnconfirmed) { sweep(false, false); }
TEST_P(FailedKvAllocations, EndAPullWhoseOfferIsCancelled) { sweep(false, true); }

TEST_P(FailedKvAllocations, EndAPullThatHasToDial) {
  if (backend() != "tcp") GTEST_SKIP() << "each backend's own connecting has a sweep of its own";
  sweep(true, false);
}

ON_EVERY_BACKEND(FailedKvAllocations);

TEST(KvOffers, LapseThoughTheHeapHasRunOut) {
  const Paged pages({});
  const KvCache cache(Agent(options_for("tcp")), pages.tensors(), pages.options());
  const FailingHeap heap(0, FailingHeap::kAll, "towline-kv");
  const KvOffer offer = cache.offer({1}, 1, {.lease = 1ms, .layerwise = true});
  EXPECT_TRUE(eventually([&] { return offer.failed(); }));
  EXPECT_TRUE(FailingHeap::mend());
}

}  // namespace
}  // namespace towline::test
