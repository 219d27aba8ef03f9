#pragma once

#include <gmock/gmock.h>

#include <thread>

#include <towline/common/error.hpp>
#include <towline/common/units.hpp>

/// The statement must throw `Type`, with a message that holds `fragment`.
#define EXPECT_ERROR(statement, Type, fragment) \
  EXPECT_THAT([&] { statement; }, ::testing::ThrowsMessage<Type>(::testing::HasSubstr(fragment)))

namespace towline::test {

using namespace std::chrono_literals;

/// Polls for something that another thread or process brings about.
template <class Condition>
bool eventually(Condition condition) {
  const auto deadline = Clock::now() + 30s;
  while (!condition()) {
    if (Clock::now() > deadline) return false;
    std::this_thread::sleep_for(5ms);
  }
  return true;
}

}  // namespace towline::test
