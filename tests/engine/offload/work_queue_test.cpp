#include <thread>

#include <towline/engine/offload/work_queue.hpp>
#include <towline/transport/event.hpp>

#include "support/expect.hpp"

namespace towline::test {
namespace {

class WorkQueueTest : public ::testing::Test {
 protected:
  void put(char name) {
    queue_.put([this, name] { ran_ += name; });
  }

  WorkQueue queue_{2};
  std::string ran_;
};

TEST_F(WorkQueueTest, AFullQueueRunsItsOldest) {
  for (const char name : {'a', 'b', 'c'}) put(name);
  EXPECT_EQ(ran_, "a");
  EXPECT_TRUE(queue_.run_next());
  EXPECT_EQ(ran_, "ab");
  EXPECT_FALSE(queue_.empty());
  queue_.drain();
  EXPECT_EQ(ran_, "abc");
  EXPECT_TRUE(queue_.empty());
  EXPECT_FALSE(queue_.run_next());
}

TEST_F(WorkQueueTest, SwitchingItOffLosesNothingAndKeepsTheOrder) {
  put('a');
  queue_.set_enabled(false);
  EXPECT_EQ(queue_.size(), 1);
  put('b');
  EXPECT_EQ(ran_, "ab");
  queue_.set_enabled(true);
  put('c');
  EXPECT_EQ(ran_, "ab");
}

TEST_F(WorkQueueTest, WorkMayThrowOrPutMore) {
  queue_.put([] { throw ResourceError("no room"); });
  queue_.put([&] { put('a'); });
  EXPECT_ERROR(queue_.drain(), ResourceError, "no room");
  queue_.drain();
  EXPECT_EQ(ran_, "a");
}

TEST_F(WorkQueueTest, DrainWaitsForWorkThatAnotherThreadIsRunning) {
  const Event started;
  queue_.put([&] {
    started.set();
    std::this_thread::sleep_for(50ms);
    ran_ = "slow";
  });
  const std::jthread other([&] { queue_.run_next(); });
  started.wait();
  queue_.drain();
  EXPECT_EQ(ran_, "slow");
}

}  // namespace
}  // namespace towline::test
