#pragma once

#include <map>
#include <mutex>

#include <towline/engine/pool/protocol/extent_map.hpp>
#include <towline/storage/memory/allocation.hpp>

namespace towline::pooling {

/// Gives a `delta` draft's share the pages of a freed share with the same name and size. A publish
/// on a fast link would otherwise spend most of its time in page faults. NodeServer uses it from
/// any thread.
///
/// It keeps one idle allocation for each name and size that are in use. The kernel may take an idle
/// allocation's pages at any time, so they do not count against the node's capacity.
class PageRecycler {
 public:
  /// Returns private memory for `draft`'s share on `arc`, which may outlive the recycler. The bytes
  /// of tensors are undefined until they are written, and the bytes between them are zeros.
  std::shared_ptr<Allocation> allocate(const VersionRecord& draft, Arc arc,
                                       std::string_view layout);

 private:
  using Key = std::pair<std::string, uint64_t>;

  struct IdlePages {
    std::mutex mutex;
    std::shared_ptr<Allocation> pages;

    std::shared_ptr<Allocation> exchange(std::shared_ptr<Allocation> next);
  };

  std::shared_ptr<IdlePages> idle_pages_for(const Key& key);

  std::mutex mutex_;
  /// The allocations of each name and size own its entry.
  std::map<Key, std::weak_ptr<IdlePages>> idle_;
};

}  // namespace towline::pooling
