#include <cmath>

#include "support/expect.hpp"

namespace towline::test {
namespace {

TEST(Units, SizesAsPeopleTypeThem) {
  EXPECT_EQ(parse_bytes("4096"), 4096);
  EXPECT_EQ(parse_bytes("20GiB"), 20 * kGiB);
  EXPECT_EQ(parse_bytes(" 20 gb\n"), 20'000'000'000);
  EXPECT_EQ(parse_bytes("1.5M"), 3 * kMiB / 2);
  for (const char* bad : {"", "GiB", "-1", "12 apples", "nan", "1e30", "1,5GB"}) {
    EXPECT_ERROR(parse_bytes(bad), InvalidArgumentError, "is not a size") << bad;
  }
  EXPECT_EQ(format_bytes(512), "512 B");
  EXPECT_EQ(format_bytes(4 * kGiB), "4.0 GiB");
  EXPECT_EQ(format_bytes(UINT64_MAX), "16.0 EiB");
}

TEST(Units, TimeLimits) {
  EXPECT_EQ(from_seconds(0.25), 250ms);
  EXPECT_GT(Clock::now() + from_seconds(INFINITY), Clock::now() + 24h);
  EXPECT_ERROR(from_seconds(-1), InvalidArgumentError, "zero or more");
  EXPECT_ERROR(from_seconds(NAN), InvalidArgumentError, "zero or more");
}

TEST(Text, ANameCannotForgeALine) { EXPECT_EQ(quote("a\nb\x1b[0m é"), "'a\\x0ab\\x1b[0m é'"); }

}  // namespace
}  // namespace towline::test
