// Users store layouts and every lease carries one, so the bytes of format 1 must never change.

#include <towline/storage/layout/layout.hpp>

#include "support/expect.hpp"
#include "support/hex.hpp"

namespace towline::test {
namespace {

TEST(LayoutBytes, AStridedMatrixAndAnUnnamedScalar) {
  const Layout layout({{"ab", {DType::named("float32"), {3, 4}, {9, 2}, 0x120}},
                       {"", {DType::named("int64"), {}, {}, 0x408}}});
  const std::string bytes = from_hex(
      "01 0200000000000000"
      "0200000000000000 6162 0b 2001000000000000 02"
      "0300000000000000 0900000000000000 0400000000000000 0200000000000000"
      "0000000000000000 07 0804000000000000 00");
  EXPECT_EQ(layout.serialize(), bytes);
  EXPECT_EQ(Layout::parse(bytes).entries(), layout.entries());
}

}  // namespace
}  // namespace towline::test
