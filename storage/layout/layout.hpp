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

/// Names, dtypes, shapes, strides and offsets of a set of tensors. Immutable, and always valid.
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

  /// In the order given.
  const std::vector<Entry>& entries() const { return entries_; }
  /// In order of offset.
  const std::vector<Extent>& extents() const { return extents_; }
  /// Up to the end of the last extent.
  uint64_t nbytes() const { return extents_.empty() ? 0 : extents_.back().region.end(); }

  /// The padding just before one of `extents()`. Empty if there is none, or a gap.
  Region padding_before(const Extent& extent) const;
  /// False if `region`, which ends within `nbytes()`, surely holds no gap.
  bool may_have_gap_in(Region region) const;

  /// Null when there is no such tensor. It looks at the entry `likely` first.
  const Entry* find(std::string_view name, size_t likely = SIZE_MAX) const;

 private:
  void index_names();
  void find_extents();
  void find_gaps();
  size_t bucket_of(std::string_view name) const;

  std::vector<Entry> entries_;
  std::vector<size_t> buckets_;  ///< Open addressing: an entry's index plus one, or zero.
  std::vector<size_t> by_offset_;
  std::vector<Extent> extents_;
  /// In order: the gaps before extents, and the extents that may have gaps inside.
  std::vector<Region> gapped_;
};

}  // namespace towline
