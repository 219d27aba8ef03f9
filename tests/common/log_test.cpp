#include <gmock/gmock.h>

#include <towline/common/log.hpp>

namespace towline::test {
namespace {

TEST(Log, ASinkGetsOneLineEachUntilTheDefaultIsBack) {
  using Line = std::pair<LogLevel, std::string>;
  const auto heard = std::make_shared<std::vector<Line>>();
  ::testing::internal::CaptureStderr();
  set_log_sink([heard](LogLevel level, std::string_view message) {
    heard->emplace_back(level, message);
    throw std::runtime_error("a sink's own trouble");
  });
  warn("one\ntwo");
  inform("three");
  set_log_sink({});
  warn("four");
  EXPECT_EQ(::testing::internal::GetCapturedStderr(), "towline: four\n");
  EXPECT_THAT(*heard, ::testing::ElementsAre(Line(LogLevel::kWarning, "one\\x0atwo"),
                                             Line(LogLevel::kInfo, "three")));
}

}  // namespace
}  // namespace towline::test
