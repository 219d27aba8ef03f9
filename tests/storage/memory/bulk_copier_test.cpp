#include <gmock/gmock.h>

#include <algorithm>
#include <random>

#include <towline/storage/memory/bulk_copier.hpp>

namespace towline::test {
namespace {

TEST(BulkCopier, CopiesExactlyThePieceAtAnyAlignment) {
  std::vector<std::byte> source(50'000);
  std::minstd_rand random(source.size());
  std::ranges::generate(source, [&] { return static_cast<std::byte>(random()); });
  for (const int64_t size : {0, 1, 16'383, 16'384, 16'385, 16'447, 16'448, 32'768, 49'900}) {
    for (int64_t offset = 0; offset < 66; ++offset) {
      std::vector<std::byte> copy(source.size());
      std::vector<std::byte> expected(source.size());
      std::copy_n(source.begin() + 3, size, expected.begin() + offset);
      BulkCopier(BulkCopier::kLeastPastCache).copy(&copy[offset], &source[3], size);
      ASSERT_TRUE(copy == expected) << size << " bytes at " << offset;
    }
  }
}

}  // namespace
}  // namespace towline::test
