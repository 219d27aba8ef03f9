#pragma once

#include <memory>

#include <towline/storage/layout/layout.hpp>

namespace towline {

/// A layout that is likely to be wanted again, with a copy of its contents in three blocks. Those
/// are far quicker to compare than its own names and shapes, which lie wherever the heap had room.
class RecentLayout {
 public:
  /// This thread's last one with about so many tensors. Programs move the same sets again and
  /// again.
  static RecentLayout& for_count(size_t tensors);

  RecentLayout() : RecentLayout(Layout()) {}
  explicit RecentLayout(Layout layout);

  const std::shared_ptr<const Layout>& layout() const { return layout_; }

  /// Compares tensors with it, in their order.
  class Comparison {
   public:
    explicit Comparison(const RecentLayout& with)
        : names_(with.names_), numbers_(with.numbers_), offsets_(with.offsets_) {}

    /// The view's offset is left out.
    void next(std::string_view name, const View& view);
    /// Whether those were all of its tensors, and lie at these offsets.
    bool is_equal_at(std::span<const uint64_t> offsets) const;

   private:
    bool equal_ = true;
    std::string_view names_;
    std::span<const int64_t> numbers_;
    std::span<const uint64_t> offsets_;
  };

 private:
  std::shared_ptr<const Layout> layout_;
  std::string names_;
  /// For each tensor: the length of its name, its dtype, its rank, and each size and stride.
  std::vector<int64_t> numbers_;
  std::vector<uint64_t> offsets_;
};

}  // namespace towline
