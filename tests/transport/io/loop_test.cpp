// These tests check that other threads can run a loop's tasks.

#include <thread>

#include <towline/transport/event.hpp>
#include <towline/transport/io/loop.hpp>

#include "support/expect.hpp"

namespace towline::test {
namespace {

TEST(Loops, AreNotLentDuringATaskNorToOne) {
  Loop loop("test");
  Loop other("test");
  const Event started;
  const Event may_end;
  loop.post([&] {
    EXPECT_FALSE(loop.try_run([] { FAIL(); }));
    EXPECT_FALSE(other.try_run([] { FAIL(); }));
    started.set();
    may_end.wait();
  });
  started.wait();
  EXPECT_FALSE(loop.try_run([] { FAIL(); }));
  may_end.set();
  std::thread::id ran_on;
  EXPECT_TRUE(
      eventually([&] { return loop.try_run([&] { ran_on = std::this_thread::get_id(); }); }));
  EXPECT_EQ(ran_on, std::this_thread::get_id());
  loop.stop();
}

TEST(Loops, RunAStrandsTasksInOrderThoughOneThrows) {
  Loop loop("test", 4);
  const auto in_order = loop.make_strand();
  std::vector<int> ran;
  std::vector<int> posted;
  for (int number = 0; number < 1000; ++number) {
    posted.push_back(number);
    in_order([&ran, number] {
      ran.push_back(number);
      if (number == 500) throw ResourceError("a task's own trouble");
    });
  }
  loop.stop();
  EXPECT_EQ(ran, posted);
  EXPECT_FALSE(in_order([] { FAIL(); }));
}

TEST(Loops, HoldTheirOwnTasksBackWhileLent) {
  Loop loop("test");
  Timer timer(loop);
  const Event posted;
  const Event timed;
  EXPECT_TRUE(loop.try_run([&] {
    loop.post([&] { posted.set(); });
    timer.start(0s, [&] { timed.set(); });
    std::this_thread::sleep_for(100ms);
    EXPECT_FALSE(posted.done() || timed.done());
  }));
  loop.stop();
  EXPECT_TRUE(posted.done() && timed.done());
  EXPECT_FALSE(loop.try_run([] { FAIL(); }));
}

}  // namespace
}  // namespace towline::test
