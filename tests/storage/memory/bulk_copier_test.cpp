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
  for (const int64_t size :
       {0, 1, 2047, 2048, 4096, 4097, 16'383, 16'384, 16'385, 16'447, 16'448, 32'768, 49'900}) {
    for (int64_t offset = 0; offset < 66; ++offset) {
      std::vector<std::byte> copy(source.size());
      std::vector<std::byte> expected(source.size());
      std::copy_n(source.begin() + 3, size, expected.begin() + offset);
      BulkCopier copier(BulkCopier::kLeastPastCache);
      copier.copy(&copy[offset], &source[3], size);
      copier.finish();
      ASSERT_TRUE(copy == expected) << size << " bytes at " << offset;
    }
  }
}

TEST(BulkCopier, CopiesAnyNumberOfScatteredPiecesAndNothingBetweenThem) {
  constexpr size_t kLongest = 10'000;
  constexpr size_t kMostPieces = 20;
  std::vector<std::byte> source(2 * kLongest);
  std::minstd_rand random(source.size());
  std::ranges::generate(source, [&] { return static_cast<std::byte>(random()); });
  for (size_t pieces = 1; pieces <= kMostPieces; ++pieces) {
    std::vector<std::byte> copy(pieces * kLongest);
    std::vector<std::byte> expected(copy.size());
    BulkCopier copier(BulkCopier::kLeastPastCache);
    for (size_t at = 0; at < copy.size(); at += kLongest) {
      const std::byte* from = &source[random() % kLongest];
      const size_t size = random() % kLongest;
      std::copy_n(from, size, &expected[at]);
      copier.copy(&copy[at], from, size);
    }
    copier.finish();
    ASSERT_TRUE(copy == expected) << pieces << " pieces";
  }
}

}  // namespace
}  // namespace towline::test
