#pragma once

#include <memory>

#include <towline/storage/layout/layout.hpp>
#include <towline/storage/layout/plan.hpp>

// This file describes where a paged KV cache's values lie, and plans copies between two caches.
// `KvCache` makes a `Geometry` on its caller's thread, and `PullJob` makes and uses a `PageMap` on
// the cache's loop. Both are immutable.

namespace towline::kv {

/// A range of a model's KV heads.
struct HeadRange {
  int64_t first = 0;
  int64_t count = 0;
  /// The model's number of KV heads.
  int64_t total = 0;

  /// Returns one rank's heads, split as `Excerpt::Split` splits a dimension.
  static HeadRange of_rank(int64_t rank, int64_t ranks, int64_t total);

  int64_t end() const { return first + count; }
};

/// Describes a paged cache in one canonical form, whatever the order of its own dimensions. Each
/// layer has some parts, such as keys and values, and each part is a view of [page, token, head,
/// the rest].
class Geometry {
 public:
  /// `order` has a letter for each dimension of the tensors, as in KvCacheOptions.
  /// Throws InvalidArgumentError.
  static Geometry of(const Layout& tensors, std::string_view order, size_t tensors_per_layer);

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
  int64_t heads() const { return view(0, 0).shape[2]; }

  /// Returns the part of a request's page table that holds tokens `start` to `stop`. Throws
  /// InvalidArgumentError if the table is too short, or names a page that the cache lacks.
  std::span<const int64_t> pages_of(const Dims& table, int64_t start, int64_t stop) const;

  /// Throws MismatchError, naming the field, unless this cache can be filled from `source`.
  void check_fillable_from(const Geometry& source) const;

 private:
  Geometry(Layout layout, size_t parts);

  std::shared_ptr<const Layout> layout_;
  size_t parts_;
};

/// Maps some tokens and heads of a request from one cache's pages to another's.
class PageMap {
 public:
  struct CacheSide {
    Geometry geometry;
    /// The request's pages, from token 0.
    const Dims& table;
    /// The index of the first head to copy, among the heads that this cache has.
    int64_t first_head;
  };

  /// Throws as `pages_of` and `check_fillable_from` do.
  PageMap(const CacheSide& from, const CacheSide& to, int64_t heads, int64_t start, int64_t stop);

  Plan plan(size_t layer) const;
  /// Zeroes the host memory that `plan(layer)` writes. It does not allocate, so it works when
  /// memory has run out.
  void wipe(size_t layer, const Memory& destination) const;

 private:
  /// The page, and the token within that page, at which each run of tokens begins.
  struct RunStarts {
    Dims pages;
    Dims tokens;

    Dims offsets_in(const View& view) const;
  };

  std::array<Geometry, 2> geometries_;
  std::array<int64_t, 2> first_heads_;
  int64_t heads_;
  /// Maps a length to the runs of that many tokens, in the source and the destination. No run
  /// crosses a page boundary on either side.
  std::map<int64_t, std::array<RunStarts, 2>> runs_;
};

}  // namespace towline::kv
