#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <towline/storage/layout/view.hpp>

namespace towline {

/// Each tensor, or group of aliases, of a packed layout starts on a multiple of this many bytes.
/// Matrix kernels choose their code by alignment up to this size.
inline constexpr uint64_t kAlignment = 256;

/// A layout holds the names, dtypes, shapes, strides and offsets of a set of tensors. It is
/// immutable, and always valid.
///
/// Tensors that share bytes are aliases. Fewer than `kAlignment` bytes between two extents are
/// padding, which a transfer may read and overwrite. Any other bytes that are no tensor's are gaps,
/// which may hold other data.
class Layout {
 public:
  struct Entry {
    std::string name;
    View view;

    bool operator==(const Entry&) const = default;
  };

  /// A range of bytes, and the entries that lie in it. Entries whose regions overlap share an
  /// extent; an empty tensor is in none.
  struct Extent {
    Region region;
    std::span<const size_t> entries;
  };

  /// Throws InvalidArgumentError for a repeated name or an invalid view.
  explicit Layout(std::vector<Entry> entries = {});
  Layout(Layout&&) = default;
  Layout& operator=(Layout&&) = default;

  /// Throws FormatError unless `bytes` came from `serialize`.
  static Layout parse(std::string_view bytes);
  std::string serialize() const;

  /// Returns the entries in the order in which they were given.
  const std::vector<Entry>& entries() const { return entries_; }
  /// Returns the extents in order of offset.
  const std::vector<Extent>& extents() const { return extents_; }
  /// Returns the bytes from offset 0 to the end of the last extent.
  uint64_t nbytes() const { return extents_.empty() ? 0 : extents_.back().region.end(); }

  /// Returns the padding just before one of `extents()`. The result is empty if there is no
  /// padding, or if a gap comes before the extent.
  Region padding_before(const Extent& extent) const;
  /// Returns false if `region`, which ends within `nbytes()`, certainly holds no gap.
  bool may_have_gap_in(Region region) const;

  /// Returns null if there is no such tensor. It tries the entry at index `likely` first.
  const Entry* find(std::string_view name, size_t likely = SIZE_MAX) const;

 private:
  void index_names();
  void find_extents();
  void find_gaps();
  size_t bucket_of(std::string_view name) const;

  std::vector<Entry> entries_;
  /// A hash table of names, with open addressing. A bucket holds an entry's index plus one, or zero
  /// if it is free.
  std::vector<size_t> buckets_;
  std::vector<size_t> by_offset_;
  std::vector<Extent> extents_;
  /// The gaps before extents, and the extents that may have gaps inside, in order of offset.
  std::vector<Region> gapped_;
};

}  // namespace towline
