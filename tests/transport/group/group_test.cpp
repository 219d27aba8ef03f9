// These tests run groups on every backend, with a thread for each rank. Ranks in processes of their
// own, which can be killed and frozen, are in tests/python.

#include <random>

#include <towline/transport/group.hpp>
#include <towline/transport/group/collective.hpp>

#include "support/backend_test.hpp"
#include "support/ranks.hpp"

namespace towline::test {
namespace {

class Groups : public RanksTest {};

TEST_P(Groups, OnlyTheFirstCollectiveOnSomeMemoryRegistersIt) {
  if (backend() != "verbs" && backend() != "libfabric") GTEST_SKIP() << "no key ends with a grant";
  Board board;
  on_threads(2, [&](int rank) {
    Mesh mesh(board, rank, 2, {options(), 100s});
    const TensorSet slot = shaped({300'000}, 1);
    const TensorSet into = shaped({100'000});
    std::vector<uint64_t> counts;
    for (const uint64_t offset : {0, 0, 50'000, 200'000}) {
      const View shard = View::contiguous({}, {100'000}, offset);
      const TensorSet mine(
          std::make_shared<const Layout>(std::vector<Layout::Entry>{{"t0", shard}}), slot.memory());
      std::vector<const TensorSet*> send(2);
      send[1 - rank] = &mine;
      Collective::run(mesh, {0, 1}, [&](Collective& step) {
        step.exchange("swap", send, [&](int from, const Layout* /*offered*/) {
          return from == rank ? std::nullopt : std::optional(into);
        });
      });
      EXPECT_TRUE(std::ranges::equal(on_host(into).bytes("t0"),
                                     on_host(slot).bytes("t0").subspan(offset, 100'000)));
      counts.push_back(mesh.agent().stats().registrations);
    }
    EXPECT_GT(counts.front(), 0);
    EXPECT_EQ(counts.back(), counts.front());
  });
}

TEST_P(Groups, EveryCollectiveFromEveryRoot) {
  const auto sizes_of = [](int rank) { return std::vector<int64_t>{rank * 100'003L, 7 - rank}; };
  for (const int size : {1, 3}) {
    std::atomic<int> arrived = 0;
    on_ranks(size, [&](const Group& group) {
      const int rank = group.rank();
      std::this_thread::sleep_for(rank * 20ms);
      ++arrived;
      group.barrier();
      EXPECT_EQ(arrived, size);

      const TensorSet mine = scattered(sizes_of(rank), rank + 1);
      const auto expect_all = [&](const std::vector<TensorSet>& parts) {
        ASSERT_EQ(parts.size(), size);
        for (int from = 0; from < size; ++from) {
          EXPECT_EQ(parts[from].layout().find("t0")->view.numel(), sizes_of(from)[0]);
          EXPECT_EQ(parts[from].memory().sole_device(), test_device());
          EXPECT_TRUE(holds(parts[from], from + 1));
        }
      };
      expect_all(group.all_gather(mine));
      for (int root = 0; root < size; ++root) {
        const TensorSet shared = packed({200'000, 0, 3}, rank == root ? 10 + root : 0);
        group.broadcast(shared, root);
        EXPECT_TRUE(holds(shared, 10 + root));

        std::vector<TensorSet> places;
        while (std::ssize(places) < size) places.push_back(packed(sizes_of(places.size())));
        EXPECT_EQ(group.gather(mine, root, places).size(), rank == root ? size : 0);
        if (rank == root) expect_all(places);
      }

      const TensorSet from_left = shaped({5000});
      group.exchange({{(rank + 1) % size, shaped({5000}, rank + 1)}},
                     {{(rank + size - 1) % size, from_left}});
      EXPECT_TRUE(holds(from_left, (rank + size - 1) % size + 1));
    });
  }
}

/// Returns a set with only the tensor of that name.
TensorSet only(const TensorSet& tensors, const std::string& name) {
  return {std::make_shared<Layout>(std::vector{*tensors.layout().find(name)}), tensors.memory()};
}

TEST_P(Groups, PiecesTravelWhileTheNextAreMadeAndNoOneWaitsForTheRoot) {
  const std::vector<int64_t> sizes{5, 300'000, 70'001, 9};
  const TensorSet made = scattered(sizes, 7);
  TensorSet places = packed(sizes);
  const Event made_two;
  const Event root_has_places;
  const Event last_begun;
  on_ranks(3, [&](const Group& group) {
    int calls = 0;
    const auto on_root = [&]() -> std::optional<TensorSet> {
      if (++calls == 1) {
        made_two.wait(60s);
        return only(made, "t0");
      }
      root_has_places.set({});
      last_begun.wait(60s);
      return std::nullopt;
    };
    const auto on_maker = [&]() -> std::optional<TensorSet> {
      if (++calls == 3) {
        made_two.set({});
        root_has_places.wait(60s);
      }
      if (calls <= 3) return only(made, text('t', calls));
      last_begun.set({});
      return std::nullopt;
    };
    const std::array<std::function<std::optional<TensorSet>()>, 3> makers{
        on_maker, [] { return std::nullopt; }, on_root};
    group.gather_as_made(2, makers.at(group.rank()), [&] {
      EXPECT_EQ(group.rank(), 2);
      EXPECT_EQ(calls, 1);
      return places;
    });
    EXPECT_TRUE(holds(places, 7));
  });
}

TEST_P(Groups, APieceThatFailsOrDoesNotFitFailsEveryRank) {
  on_ranks(3, [](const Group& group) {
    const auto gather = [&](int maker, const std::function<TensorSet()>& piece) {
      bool done = group.rank() != maker;
      group.gather_as_made(
          0, [&] { return std::exchange(done, true) ? std::nullopt : std::optional(piece()); },
          [] { return packed({8}); });
    };
    for (const int maker : {0, 2}) {
      EXPECT_ERROR(gather(maker, []() -> TensorSet { throw FormatError("no luck"); }), Error,
                   "no luck");
      EXPECT_ERROR(gather(maker, [] { return packed({9}); }), MismatchError, "[9]");
      EXPECT_ERROR(gather(maker, [] { return packed({8, 8}); }), MismatchError,
                   "the root has no place for tensor 't1'");
      gather(maker, [] { return packed({8}); });
    }

    // The mismatch ends this loop, which shows that pieces go out before their rank has made its
    // last.
    const auto deadline = std::chrono::steady_clock::now() + 60s;
    const auto endless = [&, made = 0]() mutable -> std::optional<TensorSet> {
      if (group.rank() != 1 || std::chrono::steady_clock::now() > deadline) return std::nullopt;
      std::this_thread::sleep_for(10ms);
      return only(packed({kMiB, 8}), ++made == 1 ? "t0" : "t1");
    };
    EXPECT_ERROR(group.gather_as_made(0, endless, [] { return packed({kMiB}); }), MismatchError,
                 "no place for tensor 't1'");
    EXPECT_LT(std::chrono::steady_clock::now(), deadline);
  });
}

TEST_P(Groups, WhateverIsThrownDuringAnExchangeFailsEveryRank) {
  on_ranks(2, [](const Group& group) {
    const int other = 1 - group.rank();
    const auto exchange = [&](const std::function<void()>& meanwhile) {
      group.exchange({{other, shaped({kMiB}, 1)}}, {{other, shaped({kMiB})}}, meanwhile);
    };
    if (group.rank() == 0) {
      EXPECT_THROW(exchange([] { throw 7; }), int);
    } else {
      EXPECT_ERROR(exchange([] {}), Error, "rank 0");
    }
    exchange([] {});
  });
}

TEST_P(Groups, AllReduceOfSizesThatDoNotDivide) {
  on_ranks(3, [](const Group& group) {
    for (const int count : {0, 2, 100'001}) {
      for (const auto& [reduction, factor, start] : {std::tuple(Reduction::kSum, 3, -3),
                                                     {Reduction::kMin, 1, -2},
                                                     {Reduction::kMax, 1, 0}}) {
        const TensorSet values = counting(count, -group.rank(), test_location());
        group.all_reduce(values, reduction);
        const TensorSet result = on_host(values);
        for (int i = 0; i < count; ++i) ASSERT_EQ(numbers(result)[i], start + factor * i);
      }
    }
  });
}

/// Returns a tensor of random bits in host memory.
TensorSet random_bits(std::string_view dtype, int rank) {
  TensorSet made = on_host(shaped({20'011}, 0, dtype));
  std::mt19937 bits(rank);
  for (std::byte& each : made.bytes("t0")) each = std::byte(bits() % (dtype == "bool" ? 2 : 256));
  return made;
}

TEST_P(Groups, AllReduceRunsOnTheDeviceAndGivesTheHostsBits) {
  if (test_device() == nullptr) GTEST_SKIP() << "this is for a device's memory";
  const auto reductions = [] {
    return test_memory() == "simulated" ? HostDevice::get().reductions.load() : 0;
  };
  const uint64_t before = reductions();
  on_ranks(3, [](const Group& group) {
    for (const std::string_view dtype : {"float32", "float64", "float16", "bfloat16", "int64",
                                         "int32", "int16", "int8", "uint8", "bool"}) {
      for (const Reduction reduction : {Reduction::kSum, Reduction::kMax}) {
        const TensorSet expected = random_bits(dtype, group.rank());
        // A GPU has a NaN of its own, so the floats are kept small.
        const size_t width = expected.layout().entries()[0].view.dtype.size();
        const std::span bytes = expected.bytes("t0");
        for (size_t top = width - 1; top < bytes.size(); top += width)
          bytes[top] &= std::byte{0xbf};
        const TensorSet values = expected.packed(test_location());
        group.all_reduce(expected, reduction);
        group.all_reduce(values, reduction);
        EXPECT_TRUE(std::ranges::equal(on_host(values).bytes("t0"), bytes)) << dtype;
      }
    }
  });
  EXPECT_EQ(reductions() - before, test_memory() == "simulated" ? 3 * 10 * 2 : 0);
}

TEST_P(Groups, ASubgroupWithoutRankZeroInAnOrderOfItsOwn) {
  on_ranks(3, [](const Group& group) {
    const std::optional<Group> pair = group.subgroup({2, 1});
    ASSERT_EQ(pair.has_value(), group.rank() != 0);
    if (pair) {
      EXPECT_EQ(pair->rank(), 2 - group.rank());
      const TensorSet shared = shaped({1000}, group.rank());
      pair->broadcast(shared, 0);
      EXPECT_TRUE(holds(shared, 2));
    }
    group.barrier();
    EXPECT_ERROR(group.subgroup({1, 1}), InvalidArgumentError, "listed twice");
    EXPECT_ERROR(group.subgroup({3}), InvalidArgumentError, "has no rank 3");
  });
}

TEST_P(Groups, OneRankOfThreeThrowsAndTheNextRoundIsUnaffected) {
  on_ranks(3, [](const Group& group) {
    const std::optional<Group> pair = group.subgroup({1, 2});
    for (int throw_at = 0; throw_at < 3; ++throw_at) {
      const auto maybe_throw = [&](int point) {
        if (group.rank() == 1 && point == throw_at) throw std::range_error("out of luck");
      };
      const auto round = [&] {
        maybe_throw(0);
        group.all_gather(shaped({100}));
        maybe_throw(1);
        if (pair) pair->barrier();
        maybe_throw(2);
      };
      if (group.rank() == 1) {
        EXPECT_THROW(group.run(round), std::range_error);
      } else {
        EXPECT_ERROR(group.run(round), RankError, "rank 1 failed: out of luck");
      }
      group.run([&] {
        if (pair) pair->barrier();
        EXPECT_TRUE(holds(group.all_gather(shaped({100}, group.rank() + 1))[2], 3));
      });
    }
  });
}

TEST_P(Groups, AFailureIsPutDownToItsRankWhateverItsText) {
  on_ranks(2, [](const Group& group) {
    const auto round = [&](int thrower, const std::string& why) {
      return attempt([&] {
        group.run([&] {
          if (group.rank() == thrower) throw RankError(why);
        });
      });
    };
    const std::string told = "rank 0 failed: no luck";
    EXPECT_EQ(round(0, "no luck").message(), group.rank() == 0 ? "no luck" : told);
    EXPECT_EQ(round(1, told).message(), group.rank() == 1 ? told : "rank 1 failed: " + told);
  });
}

TEST_P(Groups, RanksThatDisagreeAllFailAndGoOn) {
  on_ranks(3, [](const Group& group) {
    const bool odd = group.rank() == 2;
    const TensorSet data = shaped({8}, 1);
    EXPECT_ERROR(group.broadcast(data, odd ? 1 : 0), MismatchError,
                 "rank 0 called broadcast from 0, but rank 2 called broadcast from 1");
    EXPECT_ERROR(group.broadcast(odd ? shaped({2, 4}) : data, 0), MismatchError,
                 "its shape is [8]");
    EXPECT_ERROR(group.all_reduce(odd ? shaped({8}, 0, "int8") : data), MismatchError,
                 "on uint8 [8], but rank 2 called all_reduce (sum) on int8 [8]");
    EXPECT_ERROR(odd ? group.exchange({}, {{0, data}}) : group.exchange({}, {}), MismatchError,
                 "from rank 0: it sends nothing, and this rank receives 1 tensors");
    const auto viewed = [&](const std::string& name, Dims strides) {
      const View view{{}, {8}, std::move(strides)};
      return TensorSet(std::make_shared<Layout>(std::vector<Layout::Entry>{{name, view}}),
                       data.memory());
    };
    EXPECT_ERROR(group.broadcast(odd ? viewed("other", {1}) : data, 0), MismatchError,
                 "it sends no tensor 'other'");
    EXPECT_ERROR(group.all_reduce(odd ? viewed("t0", {0}) : data), MismatchError, "tensor 't0'");
    EXPECT_ERROR(group.broadcast(data, odd ? 7 : 0), Error, "a group of 3 has no rank 7");
    EXPECT_ERROR(group.run([&] { odd ? group.barrier() : void(); }), MismatchError, "round's end");
    EXPECT_ERROR(group.agree(odd ? "this" : "that"), MismatchError,
                 "rank 0 called that, but rank 2 called this");
    EXPECT_TRUE(holds(data, 1));
    group.barrier();
  });
}

TEST_P(Groups, ARankThatLeavesIsNamedAndTheRestCanGoOn) {
  on_ranks(3, [](const Group& group) {
    group.barrier();
    if (group.rank() == 0) return;
    EXPECT_ERROR(group.all_gather(shaped({8})), ConnectionError, "rank 0 has gone");
    if (const auto rest = group.subgroup({1, 2})) rest->barrier();
  });
}

ON_EVERY_BACKEND(Groups);
ON_DEVICES(Groups, "shm_simulated", "shm_standin");

TEST(GroupWaits, ARankThatDoesNotComeIsNamedAndCanCatchUp) {
  Board board;
  const Event gave_up;
  on_threads(2, [&](int rank) {
    const Group group(board, rank, 2, {options_for("auto"), rank == 0 ? 3s : 100s});
    if (rank == 1) gave_up.wait();
    EXPECT_ERROR(group.barrier(), TimeoutError, "rank 1 is alive, but did not come within 3 s");
    gave_up.set();
    group.barrier();
  });
}

TEST(GroupWaits, ARankThatCannotJoinIsNamed) {
  Board board;
  EXPECT_ERROR(Group(board, 1, 2, {options_for("auto"), 50ms}), TimeoutError,
               "rank 0 did not join");
  EXPECT_ERROR(Group(board, 0, 2, {options_for("auto"), 50ms}), TimeoutError,
               "rank 1 did not join");
  on_threads(2, [&](int rank) {
    EXPECT_ERROR(Group(board, rank, 2, {options_for(rank == 0 ? "tcp" : "pigeon")}), Error,
                 rank == 0 ? "rank 1 cannot start its agent: there is no backend" : "'pigeon'");
  });
  // The keys that those attempts left in the store do not mislead a new group.
  on_threads(2, [&](int rank) { Group(board, rank, 2, {options_for("auto")}).barrier(); });
}

}  // namespace
}  // namespace towline::test
