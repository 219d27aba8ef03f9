#include <gtest/gtest.h>

#include <algorithm>

#include <towline/engine/pool/node/page_recycler.hpp>

#include "support/expect.hpp"

namespace towline::test {
namespace {

using pooling::Arc;
using pooling::PageRecycler;
using pooling::VersionRecord;

constexpr std::byte kStale{0xff};

/// Has one tensor across the ends of extents, gaps of several sizes, and a tensor with strides.
Layout gapped_layout() {
  const auto bytes = [](int64_t size, uint64_t offset) {
    return View::contiguous({}, {size}, offset);
  };
  View strided = bytes(100, 30 * kMiB);
  strided.strides = {2};
  return Layout({{"a", bytes(100, 64)},
                 {"b", bytes(9 * kMiB, 256)},
                 {"c", strided},
                 {"d", bytes(1000, 40 * kMiB)}});
}

class Recycling : public ::testing::Test {
 protected:
  std::shared_ptr<Allocation> allocate(const std::string& name, Arc arc) {
    VersionRecord draft = draft_;
    draft.info.name = name;
    return recycler_.allocate(draft, arc, serialized_);
  }

  /// Fills a share and frees it.
  void use_and_free(const std::string& name, Arc arc) {
    const auto share = allocate(name, arc);
    std::fill_n(share->data(), share->size(), kStale);
  }

  const Layout layout_ = gapped_layout();
  const std::string serialized_ = layout_.serialize();
  const VersionRecord draft_ = VersionRecord::draft("w", layout_, serialized_, 1);
  PageRecycler recycler_;
};

TEST_F(Recycling, LeavesOldBytesOnlyWhereATensorWillBeWritten) {
  ASSERT_GT(draft_.extents(), 3);
  for (const Arc arc : {draft_.whole(), Arc{static_cast<uint32_t>(draft_.extents()) - 1, 3}}) {
    const auto current = allocate("w", arc);
    use_and_free("w", arc);
    const auto next = allocate("w", arc);
    uint64_t stale = 0;
    const std::byte* share = next->data();
    for (const uint32_t extent : extents_on(draft_, arc)) {
      const Region region = extent_region(draft_, extent);
      for (uint64_t offset = 0; offset < region.size; ++offset) {
        if (share[offset] == std::byte{}) continue;
        ++stale;
        const auto has_it = [&](const char* name) {
          return layout_.find(name)->view.region().contains({region.start + offset, 1});
        };
        ASSERT_TRUE(has_it("a") || has_it("b") || has_it("d")) << region.start + offset;
      }
      share += region.size;
    }
    EXPECT_GT(stale, 0) << "the pages were not used again";
  }
}

TEST_F(Recycling, NeverGivesOneNamesBytesToAnother) {
  const auto current = allocate("w", draft_.whole());
  use_and_free("w", draft_.whole());
  const auto other = allocate("v", draft_.whole());
  EXPECT_EQ(std::count(other->data(), other->data() + other->size(), kStale), 0);
}

}  // namespace
}  // namespace towline::test
