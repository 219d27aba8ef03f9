#include <towline/common/codec.hpp>

#include "support/expect.hpp"
#include "support/hex.hpp"

namespace towline::test {
namespace {

struct Point {
  uint8_t x;
  uint32_t y;
};

struct EveryKind {
  bool flag;
  std::string text;
  std::array<uint16_t, 2> pair;
  std::vector<Point> counted;
  std::optional<uint8_t> absent;
  std::optional<uint8_t> present;
  std::variant<uint8_t, Point> choice;
  Nested<Point> nested;
  Trailing<std::string_view> rest;
};

const EveryKind kSample{true, "ab", {1, 2}, {{3, 4}}, {}, 5, Point{6, 7}, {{8, 9}}, {"c", ""}};

TEST(Codec, AStructIsItsFieldsWithNoPadding) {
  EXPECT_EQ(encode(kSample), from_hex("01 0200000000000000 6162 0100 0200"
                                      "0100000000000000 03 04000000 00 01 05 01 06 07000000"
                                      "0500000000000000 08 09000000"
                                      "0100000000000000 63 0000000000000000"));
  const std::string bytes = encode(kSample);
  EXPECT_EQ(encode(decode<EveryKind>(bytes)), bytes);
}

TEST(Codec, AMessageThatEndsInsideAFieldIsRefused) {
  EveryKind sample = kSample;
  sample.rest.clear();
  const std::string bytes = encode(sample);
  for (size_t size = 0; size < bytes.size(); ++size) {
    EXPECT_ERROR(decode<EveryKind>(std::string_view(bytes).substr(0, size)), FormatError,
                 "ends early");
  }
}

TEST(Codec, ACountOrKindFromAPeerIsNotTrusted) {
  EXPECT_ERROR(decode<std::vector<Point>>(encode(~uint64_t{0})), FormatError, "ends early");
  using Choice = std::variant<uint8_t, Point>;
  EXPECT_ERROR(decode<Choice>(from_hex("02 00")), FormatError, "unknown kind");
}

TEST(Codec, ALastFieldMayBeLeftOut) {
  struct Message {
    uint8_t first;
    IfPresent<Point> second;
  };
  EXPECT_EQ(encode(Message{1, {}}), from_hex("01"));
  EXPECT_FALSE(decode<Message>(from_hex("01")).second);
  EXPECT_EQ(decode<Message>(from_hex("01 02 03000000")).second.value_or(Point()).y, 3);
}

}  // namespace
}  // namespace towline::test
