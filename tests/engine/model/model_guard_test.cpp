#include <array>
#include <atomic>
#include <future>
#include <random>
#include <thread>

#include <towline/engine/model/model_guard.hpp>

#include "support/expect.hpp"

namespace towline::test {
namespace {

constexpr ModelGuard::Depth kPart = ModelGuard::kModel + 1;

/// Starts a change that waits for the open requests. It refuses new requests, so that a test can
/// see which of them join.
class WaitingChange {
 public:
  explicit WaitingChange(ModelGuard& guard)
      : guard_(guard), thread_([&guard] {
          ModelGuard::ChangeScope(guard).shut({Code::kIncomplete, "a change is waiting"});
        }) {
    while (admits(ModelGuard::kHold)) std::this_thread::yield();
  }

  /// Returns true if a request on another thread is admitted.
  bool admits(ModelGuard::Depth depth) {
    const auto request = [&] { return attempt([&] { guard_.leave(guard_.enter(depth)); }).ok(); };
    return std::async(std::launch::async, request).get();
  }

 private:
  ModelGuard& guard_;
  std::jthread thread_;
};

TEST(ModelGuardRules, ACallJoinsAHoldAndAPartJoinsAnyRequest) {
  for (const ModelGuard::Depth open : {ModelGuard::kHold, ModelGuard::kModel, kPart}) {
    ModelGuard guard;
    const ModelGuard::Ticket ticket = guard.enter(open);
    WaitingChange change(guard);
    EXPECT_EQ(change.admits(ModelGuard::kModel), open == ModelGuard::kHold);
    EXPECT_TRUE(change.admits(kPart));
    guard.leave(guard.enter(ModelGuard::kHold));
    guard.leave(ticket);
  }
}

TEST(ModelGuardRules, ACallJoinsAGenerateButAnotherGenerateQueues) {
  for (const ModelGuard::Depth open : {ModelGuard::kPipeline, ModelGuard::kGenerate}) {
    ModelGuard guard;
    const ModelGuard::Ticket ticket = guard.enter(open);
    WaitingChange change(guard);
    EXPECT_TRUE(change.admits(ModelGuard::kModel));
    EXPECT_EQ(change.admits(ModelGuard::kGenerate), open == ModelGuard::kPipeline);
    EXPECT_FALSE(change.admits(ModelGuard::kPipeline));
    guard.leave(ticket);
  }
}

TEST(ModelGuardRules, CallsOfPartsThatOverlapCannotKeepAChangeWaiting) {
  ModelGuard guard;
  const ModelGuard::Ticket first = guard.enter(kPart);
  WaitingChange change(guard);
  const auto late = std::async(std::launch::async, [&] { return guard.enter(kPart); }).get();
  guard.leave(first);
  EXPECT_FALSE(change.admits(kPart));
  EXPECT_TRUE(change.admits(kPart + 1));
  guard.leave(late);
}

TEST(ModelGuardRules, ModelsThatShareWeightsShareTheirRequestsAndFaults) {
  ModelGuard outer;
  ModelGuard inner;
  const ModelGuard::Ticket ticket = inner.enter(ModelGuard::kModel);
  inner.share_with(outer);
  EXPECT_ERROR(ModelGuard::ChangeScope{outer}, InvalidArgumentError, "holds the weights");
  inner.leave(ticket);
  inner.ledger()->set_fault("torn");
  EXPECT_ERROR(outer.enter(ModelGuard::kModel), IncompleteError, "torn");
}

TEST(ModelGuardRules, AnotherReloaderStartsAFailedReloadAnew) {
  Ledger ledger;
  const Ledger::Stamp stamp{.number = 2, .id = 7, .loader = 1};
  ledger.begin({"a", "b"}, stamp);
  ledger.fill("a", stamp);
  EXPECT_EQ(ledger.begin({"a", "b"}, stamp), std::vector({false, true}));
  EXPECT_EQ(ledger.begin({"a", "b"}, {2, 7, 2}), std::vector({true, true}));
  ledger.begin({"a"}, stamp);
  EXPECT_THAT(ledger.verdict().message(), ::testing::HasSubstr("the first values in 'b'"));
}

/// A model whose weights are plain numbers, so that ThreadSanitizer reports any pass that overlaps
/// a change.
class StressedModel {
 public:
  void act(std::mt19937& random) {
    // This guard stands for a short-lived model that has the same weights.
    ModelGuard passing;
    ModelGuard& guard = random() % 4 == 0 ? passing : guard_;
    guard.share_with(guard_);
    const bool fails = random() % 8 == 0;
    const Status outcome = attempt([&] {
      switch (random() % 8) {
        case 0:
          return reload(guard, random() % 2 == 0, fails);
        case 1:
          return update(fails, random() % 2 == 0);
        case 2:
          return request(guard, ModelGuard::kHold, ModelGuard::kModel);
        case 3:
          return request(guard, ModelGuard::kModel, kPart);
        case 4:
          return request(guard, kPart, kPart + 1);
        case 5:
          return request(guard, ModelGuard::kGenerate, ModelGuard::kModel);
        default:
          return request(guard, ModelGuard::kModel, std::nullopt);
      }
    });
    EXPECT_TRUE(outcome.ok() || outcome.code() == Code::kIncomplete) << outcome.message();
  }

  std::atomic<int> passes = 0;
  std::atomic<int> changes = 0;

 private:
  /// Reads half of the weights itself, and has another thread read the rest in a call of `inner`.
  void request(ModelGuard& guard, ModelGuard::Depth depth, std::optional<ModelGuard::Depth> inner) {
    const ModelGuard::Ticket ticket = guard.enter(depth);
    const int first = weights_.front();
    const auto read_rest = [&] {
      const ModelGuard::Ticket joined = guard_.enter(inner.value_or(kPart));
      for (const int weight : weights_) EXPECT_EQ(weight, first);
      guard_.leave(joined);
    };
    std::this_thread::yield();
    std::async(inner ? std::launch::async : std::launch::deferred, read_rest).get();
    guard.leave(ticket);
    ++passes;
  }

  void write(bool fails) {
    guard_.ledger()->set_fault("torn");
    const int version = ++changes;
    for (int& weight : weights_) {
      weight = version;
      if (fails) throw IncompleteError("the source failed");
      std::this_thread::yield();
    }
    guard_.ledger()->reset(version);
  }

  void reload(ModelGuard& guard, bool waits, bool fails) {
    ModelGuard::ChangeScope change(guard);
    change.shut(waits ? Status() : Status(Code::kIncomplete, "busy"));
    write(fails);
  }

  void update(bool fails, bool tries_at_once) {
    guard_.defer(this, [this, fails] { write(fails); });
    if (tries_at_once) guard_.make_deferred_if_idle();
  }

  ModelGuard guard_;
  std::array<int, 4> weights_{};
};

class ModelGuardStress : public ::testing::TestWithParam<unsigned> {};

TEST_P(ModelGuardStress, NoRequestSeesTwoVersionsAndNoneHangs) {
  StressedModel model;
  {
    std::array<std::jthread, 6> threads;
    for (unsigned thread = 0; thread < threads.size(); ++thread) {
      threads.at(thread) = std::jthread([&model, seed = 100 * GetParam() + thread] {
        std::mt19937 random(seed);
        for (int step = 0; step < 400; ++step) model.act(random);
      });
    }
  }
  EXPECT_GT(model.passes, 300);
  EXPECT_GT(model.changes, 200);
}

INSTANTIATE_TEST_SUITE_P(Seeds, ModelGuardStress, ::testing::Range(1U, 4U));

}  // namespace
}  // namespace towline::test
