#pragma once

#include <memory>

#include <towline/storage/layout/layout.hpp>
#include <towline/storage/layout/plan.hpp>

namespace towline::kv {

/// Some of a model's KV heads.
struct HeadRange {
  int64_t first = 0;
  int64_t count = 0;
  /// The model's.
  int64_t total = 0;

  /// One rank's, as `Excerpt::Split` cuts them.
  static HeadRange of_rank(int64_t rank, int64_t ranks, int64_t total);

  int64_t end() const { return first + count; }
};

/// A paged cache in one form, whatever its own order: each layer is some parts, such as keys and
/// values, and each part a view of [page, token, head, the rest]. Immutable.
class Geometry {
 public:
  /// `order` has a letter for each dimension of the tensors, as in KvCacheOptions.
  /// Throws InvalidArgumentError.
  static Geometry of(const Layout& tensors, std::string_view order, size_t tensors_per_layer);

  /// Throws FormatError.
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
  int64_t heads() const { return view(0, 0).shape[2]; }

  /// The part of a request's page table that holds tokens `start` to `stop`. Throws
  /// InvalidArgumentError if the table is too short, or names a page that the cache lacks.
  std::span<const int64_t> pages_of(const Dims& table, int64_t start, int64_t stop) const;

  /// Throws MismatchError, naming the field, unless this cache can be filled from `source`.
  void check_fillable_from(const Geometry& source) const;

 private:
  Geometry(Layout layout, size_t parts);

  std::shared_ptr<const Layout> layout_;
  size_t parts_;
};

/// How some tokens and heads of a request go from one cache's pages to another's.
class PageMap {
 public:
  struct CacheSide {
    Geometry geometry;
    /// The request's pages, from token 0.
    const Dims& table;
    /// Where the heads start, among those that this cache has.
    int64_t first_head;
  };

  /// Throws as `pages_of` and `check_fillable_from` do.
  PageMap(const CacheSide& from, const CacheSide& to, int64_t heads, int64_t start, int64_t stop);

  Plan plan(size_t layer) const;
  /// Zeroes what that plan writes, in host memory. It does not call the heap.
  void wipe(size_t layer, const Memory& destination) const;

 private:
  /// Where runs of tokens begin.
  struct RunStarts {
    Dims pages;
    Dims tokens;

    Dims offsets_in(const View& view) const;
  };

  std::array<Geometry, 2> geometries_;
  std::array<int64_t, 2> first_heads_;
  int64_t heads_;
  /// Runs that cross no page on either side, by their length.
  std::map<int64_t, std::array<RunStarts, 2>> runs_;
};

}  // namespace towline::kv
