#pragma once

#include <memory>

#include <towline/engine/kv/options.hpp>
#include <towline/storage/layout/layout.hpp>
#include <towline/storage/layout/plan.hpp>

// This file describes where a paged KV cache's values lie. `KvCache` makes a `Geometry` on its
// caller's thread, and `PullJob` parses a peer's on the cache's loop. It is immutable.

namespace towline::kv {

/// A range of a model's KV heads or layers.
struct IndexRange {
  int64_t first = 0;
  int64_t count = 0;
  /// The number that the model has.
  int64_t total = 0;

  /// Returns one rank's heads, split as `Excerpt::Split` splits a dimension.
  static IndexRange of_rank(int64_t rank, int64_t ranks, int64_t total);

  int64_t end() const { return first + count; }
  /// Returns the indices that are in `other` too.
  IndexRange within(const IndexRange& other) const;

  bool operator==(const IndexRange&) const = default;
};

/// Stands for a model's number of heads in a part of which each rank has one head, where the caller
/// has not said whether the ranks share them. The other side of a hand-off settles it.
inline constexpr int64_t kUnknownHeads = 0;

/// Describes a paged cache in one canonical form, whatever the order of its own dimensions. Each
/// layer has some parts, such as keys and values, and each part is a view of [page, token, head,
/// the rest].
class Geometry {
 public:
  /// Throws InvalidArgumentError.
  static Geometry of(const Layout& tensors, const KvCacheOptions& options);

  /// Reads what `serialize` wrote. Throws FormatError.
  static Geometry parse(std::string_view bytes);
  std::string serialize() const;

  const std::shared_ptr<const Layout>& layout() const { return layout_; }
  size_t layers() const { return layout_->entries().size() / parts_; }
  size_t parts() const { return parts_; }
  const View& view(size_t layer, size_t part) const {
    return layout_->entries()[layer * parts_ + part].view;
  }
  int64_t pages() const { return view(0, 0).shape[0]; }
  int64_t page_size() const { return view(0, 0).shape[1]; }
  /// Returns the model's number of heads in a part, or `kUnknownHeads`.
  int64_t total_heads(size_t layer, size_t part) const {
    return total_heads_[layer * parts_ + part];
  }
  /// Returns the distinct values of `total_heads`, in order.
  Dims head_totals() const;

  /// Returns the part of a request's page table that holds tokens `start` to `stop`. Throws
  /// InvalidArgumentError if the table is too short, or names a page that the cache lacks.
  std::span<const int64_t> pages_of(const Dims& table, int64_t start, int64_t stop) const;

 private:
  Geometry(Layout layout, size_t parts, Dims total_heads);

  std::shared_ptr<const Layout> layout_;
  size_t parts_;
  Dims total_heads_;
};

}  // namespace towline::kv
