#pragma once

#include <array>
#include <map>

#include <towline/engine/kv/ticket.hpp>
#include <towline/storage/layout/plan.hpp>

namespace towline::kv {

/// Maps some tokens of a request from one offer's pages to a cache's own. `PullJob` makes and uses
/// it on the cache's loop. It is immutable, and its layers are numbered as the destination's are.
class PageMap {
 public:
  struct CacheSide {
    Geometry geometry;
    const CachePlace& place;
    /// The request's pages, from token 0.
    const Dims& table;
  };

  /// `heads` are those that the destination takes from this source. Throws as `pages_of` does, or a
  /// MismatchError that names the field in which the caches differ.
  PageMap(const CacheSide& from, const CacheSide& to, const HeadsByTotal& heads, int64_t start,
          int64_t stop);

  /// Returns true if no layer has anything to copy.
  bool empty() const;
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

  /// One part of a layer in the source and the destination, with only the heads that are copied.
  using PartViews = std::array<View, 2>;

  void map_heads(const CacheSide& from, const CacheSide& to, const HeadsByTotal& heads);
  void map_tokens(const CacheSide& from, const CacheSide& to, int64_t start, int64_t stop);

  /// Each layer lists its parts that have any heads to copy.
  std::vector<std::vector<PartViews>> layers_;
  /// Maps a length to the runs of that many tokens, in the source and the destination. No run
  /// crosses a page boundary on either side.
  std::map<int64_t, std::array<RunStarts, 2>> runs_;
};

}  // namespace towline::kv
