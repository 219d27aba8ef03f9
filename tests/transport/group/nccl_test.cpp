// These tests run groups on a stand-in for NCCL. The ranks are threads, each with a stand-in GPU.

#include <dlfcn.h>

#include <latch>

#include <towline/storage/cuda/cuda.hpp>
#include <towline/transport/group/nccl/communicator.hpp>

#include "support/backend_test.hpp"
#include "support/ranks.hpp"
#include "support/sharded_blocks.hpp"

namespace towline::test {
namespace {

using ::testing::HasSubstr;

// This deadline also bounds the forming of the group.
constexpr Duration kDeadline = TOWLINE_SANITIZED ? 10s : 5s;

Location gpu_of(const Group& group) { return Location::on(&cuda::device(group.rank())); }

class Nccl : public MemoryTest {
 protected:
  void SetUp() override {
    REQUIRE_MEMORY("standin");
    void* found = find_in_stand_in("libnccl.so.2", "towline_nccl_controls");
    if (found == nullptr) GTEST_SKIP() << "this build has no NCCL";
    controls_ = reinterpret_cast<decltype(&towline_nccl_controls)>(found)();
  }

  void TearDown() override {
    if (controls_ != nullptr) {
      controls_->silent = controls_->broken = -1;
      EXPECT_EQ(controls_->live, 0);
    }
    MemoryTest::TearDown();
  }

  void on_ranks(int size, const std::function<void(const Group&)>& body, Duration timeout = 100s) {
    on_threads(size, [&](int rank) {
      body(Group(board_, rank, size, {options_for("tcp"), timeout, &cuda::device(rank)}));
    });
  }

  /// Returns how many operations the ranks launch in `body`.
  uint64_t operations_in(const Group& group, const std::function<void()>& body) const {
    group.barrier();  // A slower rank may have yet to launch an earlier one.
    const uint64_t before = controls_->operations;
    group.barrier();
    body();
    const uint64_t after = controls_->operations;
    group.barrier();
    return after - before;
  }

  static void expect_sum_of_three(const Group& group, Location where) {
    const TensorSet values = counting(100'001, group.rank(), where);
    group.all_reduce(values);
    const TensorSet result = on_host(values);
    for (int i = 0; i < 100'001; ++i) ASSERT_EQ(numbers(result)[i], 3 + 3 * i);
  }

  Board board_;
  NcclControls* controls_ = nullptr;
};

TEST_F(Nccl, EveryCollectiveGoesByItWhenEveryRanksTensorsAreOnItsGpu) {
  on_ranks(3, [&](const Group& group) {
    const int rank = group.rank();
    EXPECT_THAT(group.route(0), HasSubstr(text(" on cuda:", rank)));
    EXPECT_EQ(3, operations_in(group, [&] { expect_sum_of_three(group, gpu_of(group)); }));
    EXPECT_EQ(3, operations_in(group, [&] {
                const auto parts = group.all_gather(
                    scattered({1000L * rank + 1, 0, 7}, rank + 1).packed(gpu_of(group)));
                for (int from = 0; from < 3; ++from) EXPECT_TRUE(holds(parts[from], from + 1));
              }));
    EXPECT_EQ(2, operations_in(group, [&] {
                const TensorSet shared = shaped({5000}, rank).packed(gpu_of(group));
                if (const auto pair = group.subgroup({2, 1})) pair->broadcast(shared, 0);
                group.barrier();
                EXPECT_TRUE(holds(shared, rank == 0 ? 0 : 2));
              }));
  });
}

TEST_F(Nccl, WhatItCannotTakeGoesByTheTransportAndCostsNoCommunicator) {
  on_ranks(3, [&](const Group& group) {
    const Location mostly_gpu = group.rank() == 1 ? Location() : gpu_of(group);
    EXPECT_EQ(0, operations_in(group, [&] {
                expect_sum_of_three(group, mostly_gpu);
                const TensorSet shared = shaped({5000}, group.rank() + 1).packed(mostly_gpu);
                group.broadcast(shared, 0);
                EXPECT_TRUE(holds(shared, 1));
                const TensorSet odd = shaped({group.rank() == 2 ? 9 : 8}).packed(gpu_of(group));
                EXPECT_ERROR(group.broadcast(odd, 0), MismatchError, "its shape is [8]");
              }));
    EXPECT_EQ(3, operations_in(group, [&] { expect_sum_of_three(group, gpu_of(group)); }));
  });
}

TEST_F(Nccl, ADtypeThatItCannotReduceCrossesItAndIsReducedByOurKernel) {
  on_ranks(3, [&](const Group& group) {
    const TensorSet mine = on_host(shaped({8}, 0, "int16"));
    mine.bytes("t0")[14] = static_cast<std::byte>(group.rank() + 1);
    const TensorSet values = mine.packed(gpu_of(group));
    EXPECT_EQ(3, operations_in(group, [&] { group.all_reduce(values); }));
    const TensorSet sums = on_host(values);
    EXPECT_EQ(sums.bytes("t0")[14], std::byte{6});
  });
}

TEST_F(Nccl, AFailureOrADeadlineAbortsItOnEveryRankAndTheGroupGoesOn) {
  for (const bool by_deadline : {false, true}) {
    on_ranks(
        3,
        [&](const Group& group) {
          const TensorSet values = counting(1000, 1, gpu_of(group));
          if (group.rank() == 1) (by_deadline ? controls_->silent : controls_->broken) = 1;
          EXPECT_ERROR(group.all_reduce(values), Error,
                       by_deadline ? "NCCL did not finish within " : "the network has failed");
          const TensorSet kept = on_host(values);
          EXPECT_EQ(numbers(kept)[999], 1000);
          EXPECT_THAT(group.route(0), HasSubstr("no NCCL (aborted after: "));
          EXPECT_EQ(0, operations_in(group, [&] { expect_sum_of_three(group, gpu_of(group)); }));
        },
        by_deadline ? kDeadline : 100s);
    controls_->silent = controls_->broken = -1;
  }
}

/// Passes each rank's tensor to the next rank, `steps` times round a ring, and returns the last.
TensorSet pass_round(const Group& group, std::vector<TensorSet> steps) {
  const int next = (group.rank() + 1) % group.size();
  const int previous = (group.rank() + group.size() - 1) % group.size();
  for (size_t step = 1; step < steps.size(); ++step) {
    group.exchange({{next, steps[step - 1]}}, {{previous, steps[step]}});
  }
  return steps.back();
}

std::vector<TensorSet> ring_steps(const Group& group, size_t count) {
  std::vector<TensorSet> steps{shaped({1000}, group.rank() + 1).packed(gpu_of(group))};
  while (steps.size() <= count) steps.push_back(shaped({1000}).packed(gpu_of(group)));
  return steps;
}

TEST_F(Nccl, QueuedExchangesWaitForNoRankUntilTheEnd) {
  std::latch others_have_queued(2);
  on_ranks(3, [&](const Group& group) {
    const std::vector<TensorSet> steps = ring_steps(group, 7);
    group.run_queued(&cuda::device(group.rank()), [&] {
      // The others could not get past their first exchange if that waited for this rank.
      if (group.rank() == 0) others_have_queued.wait();
      pass_round(group, steps);
      if (group.rank() != 0) others_have_queued.count_down();
    });
    EXPECT_TRUE(holds(steps.back(), (group.rank() + 2) % 3 + 1));
  });
}

TEST_F(Nccl, AQueueTakesManyExchangesAndMemoryElsewhere) {
  on_ranks(3, [&](const Group& group) {
    std::vector<TensorSet> steps = ring_steps(group, 100);
    steps[50] = on_host(steps[50]);
    EXPECT_EQ(300, operations_in(group, [&] {
                group.run_queued(&cuda::device(group.rank()), [&] { pass_round(group, steps); });
              }));
    EXPECT_TRUE(holds(steps.back(), (group.rank() + 2) % 3 + 1));

    steps = ring_steps(group, 2);
    const Device* device = group.rank() == 1 ? nullptr : &cuda::device(group.rank());
    group.run_queued(device, [&] {
      EXPECT_TRUE(holds(pass_round(group, steps), (group.rank() + 1) % 3 + 1)) << "it was queued";
    });
  });
}

TEST_F(Nccl, AFailureFreesARankThatWaitsForItsGpuBehindAQueuedExchange) {
  for (const bool by_deadline : {false, true}) {
    on_ranks(
        2,
        [&](const Group& group) {
          const std::vector<TensorSet> steps = ring_steps(group, 2);
          Device& device = cuda::device(group.rank());
          const auto body = [&] {
            if (group.rank() == 1 && !by_deadline) throw FormatError("no luck");
            if (group.rank() == 1) controls_->silent = 1;
            pass_round(group, steps);
            device.current_stream()->mark()->wait();
          };
          EXPECT_ERROR(group.run([&] { group.run_queued(&device, body); }), Error,
                       by_deadline ? "NCCL did not finish within " : "no luck");
          EXPECT_THAT(group.route(0), HasSubstr("no NCCL (aborted after: "));
          group.barrier();
        },
        by_deadline ? kDeadline : 100s);
    controls_->silent = -1;
  }
}

TEST_F(Nccl, ARankThatLeavesInMidOperationIsNamed) {
  on_ranks(2, [&](const Group& group) {
    std::jthread closer;
    if (group.rank() == 1) {
      controls_->silent = 1;
      closer = std::jthread([&, before = controls_->operations.load()] {
        EXPECT_TRUE(eventually([&] { return controls_->operations == before + 2; }));
        group.close();
      });
    }
    EXPECT_ERROR(group.all_reduce(counting(1000, 1, gpu_of(group))), Error,
                 group.rank() == 1 ? "closed" : "rank 1");
  });
}

TEST_F(Nccl, AMismatchElsewhereInTheRoundAbortsAnOperationUnderWay) {
  const uint64_t before = controls_->operations;
  on_ranks(4, [&](const Group& group) {
    const int rank = group.rank();
    const std::optional<Group> pair = group.subgroup({rank & 2, rank | 1});
    const TensorSet data = shaped({8}, rank + 1).packed(gpu_of(group));
    const auto round = [&] {
      if (rank == 0) controls_->silent = 0;
      if (rank >= 2) {
        EXPECT_TRUE(eventually([&] { return controls_->operations == before + 2; }));
      }
      if (pair) pair->broadcast(data, rank == 3 ? 1 : 0);
    };
    EXPECT_ERROR(group.run(round), MismatchError, "called broadcast from 1");
    const TensorSet shared = shaped({8}, rank + 1).packed(gpu_of(group));
    group.broadcast(shared, 1);
    EXPECT_TRUE(holds(shared, 2));
    EXPECT_THAT(group.route(0), HasSubstr("no NCCL (aborted after: "));
  });
}

TEST_F(Nccl, AStartThatFailsOrNeverEndsIsAnErrorOnEveryRank) {
  on_threads(2, [&](int rank) {
    EXPECT_ERROR(Group(board_, rank, 2, {options_for("tcp"), 100s, &cuda::device(0)}), Error,
                 "NCCL cannot go on: invalid usage");
  });
  controls_->silent = 1;
  on_threads(2, [&](int rank) {
    EXPECT_ERROR(Group(board_, rank, 2, {options_for("tcp"), kDeadline, &cuda::device(rank)}),
                 Error, "NCCL did not finish within ");
  });
}

TEST(RealNccl, EveryCallIsOneThatItExports) {
  if (TOWLINE_SANITIZED) GTEST_SKIP() << "its start-up leaks";
  if (::dlopen("libnccl.so.2", RTLD_NOW | RTLD_NOLOAD) != nullptr) {
    GTEST_SKIP() << "this process has loaded another NCCL";
  }
  std::string version;
  const Status found = attempt([&] { version = nccl::version(); });
  if (found.code() == Code::kNotFound ||
      found.message().find("built without") != std::string::npos) {
    GTEST_SKIP() << found.message();
  }
  EXPECT_THAT(version, ::testing::StartsWith("NCCL 2.")) << found.message();
}

TEST_F(Nccl, GathersShardedBlocksWhenAsked) {
  on_ranks(3, [&](const Group& group) {
    const ShardedBlocks blocks(group, gpu_of(group).device);
    EXPECT_EQ(operations_in(group, [&] { blocks.run({0, 1, 2, 3}); }), 0);
    blocks.store->gather_from_now_on([] {});
    blocks.run({0, 1, 2, 3, 0});
    blocks.store->close();
    EXPECT_GT(controls_->operations, 0);
    EXPECT_THAT(group.route(0), HasSubstr("; NCCL 2."));
  });
}

}  // namespace
}  // namespace towline::test
