#include <random>

#include <towline/storage/layout/packing.hpp>

#include "support/expect.hpp"

namespace towline::test {
namespace {

View view(std::string_view dtype, Dims shape, Dims strides, uint64_t offset) {
  return {DType::named(dtype), std::move(shape), std::move(strides), offset};
}

Layout sample() {
  return Layout({{"a", view("float32", {4, 8}, {8, 1}, 0)},
                 {"half", view("float16", {3}, {1}, 1000)},
                 {"a.t", view("float32", {8, 4}, {1, 8}, 0)},
                 {"column", view("float32", {4, 2}, {100, 1}, 2000)},
                 {"empty", view("int64", {0, 3}, {3, 1}, 0)},
                 {"expanded", view("float32", {1000, 2}, {0, 1}, 9000)}});
}

TEST(Layout, SurvivesTheWire) {
  EXPECT_EQ(Layout::parse(sample().serialize()).entries(), sample().entries());
}

TEST(Layout, VersionOneStaysReadable) {
  using namespace std::string_literals;
  const std::string bytes =
      "\1"
      "\1\0\0\0\0\0\0\0"
      "\1\0\0\0\0\0\0\0w"
      "\x0a"
      "\x10\0\0\0\0\0\0\0"
      "\1"
      "\3\0\0\0\0\0\0\0"
      "\2\0\0\0\0\0\0\0"s;
  const Layout::Entry expected{"w", view("bfloat16", {3}, {2}, 16)};
  EXPECT_THAT(Layout::parse(bytes).entries(), ::testing::ElementsAre(expected));
  EXPECT_EQ(Layout({expected}).serialize(), bytes);
}

TEST(Layout, DamageIsRefusedOrHarmless) {
  const std::string good = sample().serialize();
  for (size_t size = 0; size < good.size(); ++size) {
    EXPECT_ERROR(Layout::parse(good.substr(0, size)), FormatError, "damaged");
  }
  std::mt19937 random(2);
  for (int round = 0; round < 20'000; ++round) {
    std::string bytes = good;
    bytes[random() % bytes.size()] = static_cast<char>(random());
    const Status status = attempt([&] { ASSERT_EQ(Layout::parse(bytes).serialize(), bytes); });
    ASSERT_THAT(status.code(), ::testing::AnyOf(Code::kOk, Code::kFormat));
  }
}

TEST(Layout, RefusesWhatCannotBeATensor) {
  const auto one = [](const View& only) { return Layout({{"w", only}}); };
  EXPECT_ERROR(one(view("uint8", {-1}, {1}, 0)), InvalidArgumentError, "'w': the shape [-1]");
  EXPECT_ERROR(one(view("uint8", {2}, {-1}, 0)), InvalidArgumentError, "negative stride");
  EXPECT_ERROR(one(view("uint8", {1L << 40, 1L << 40}, {0, 0}, 0)), InvalidArgumentError, "large");
  EXPECT_ERROR(one(view("uint8", {2}, {1}, UINT64_MAX)), InvalidArgumentError, "large");
  EXPECT_ERROR(Layout({{"w", {}}, {"w", {}}}), InvalidArgumentError, "two tensors are named 'w'");
}

TEST(Packing, SectionsAliasesAndGaps) {
  const Layout packed = pack_layout(sample());
  EXPECT_EQ(packed.find("a")->view, view("float32", {4, 8}, {8, 1}, 0));
  EXPECT_EQ(packed.find("a.t")->view, view("float32", {8, 4}, {1, 8}, 0));
  EXPECT_EQ(packed.find("column")->view, view("float32", {4, 2}, {2, 1}, 256));
  EXPECT_EQ(packed.find("expanded")->view, view("float32", {1000, 2}, {0, 1}, 512));
  EXPECT_EQ(packed.find("half")->view, view("float16", {3}, {1}, 768));
  EXPECT_EQ(packed.nbytes(), 774);
  EXPECT_EQ(pack_layout(packed).entries(), packed.entries());
}

TEST(Packing, InterleavedColumnsAreNotAliases) {
  const Layout packed = pack_layout(Layout({{"left", view("uint8", {100, 2}, {1000, 1}, 0)},
                                            {"right", view("uint8", {100, 2}, {1000, 1}, 2)}}));
  EXPECT_EQ(packed.nbytes(), 256 + 200);
}

TEST(Packing, AliasesOfSeveralDtypesStayAligned) {
  const Layout packed = pack_layout(
      Layout({{"bytes", view("uint8", {16}, {1}, 3)}, {"word", view("int64", {1}, {1}, 8)}}));
  EXPECT_EQ(packed.find("word")->view.offset, 8);
  EXPECT_EQ(packed.find("bytes")->view.offset, 3);
}

}  // namespace
}  // namespace towline::test
