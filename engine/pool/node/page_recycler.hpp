#pragma once

#include <map>
#include <mutex>

#include <towline/storage/memory/allocation.hpp>

namespace towline::pooling {

/// Gives a share the pages of a freed one of the same size. With few changes to send, a publish
/// would otherwise spend most of its time in page faults. NodeServer uses it from any thread.
///
/// It keeps one idle allocation for each size that is in use. The kernel may take an idle
/// allocation's pages at any time, so they do not count against the node's capacity.
class PageRecycler {
 public:
  /// Returns private memory whose bytes are undefined. It may outlive the recycler.
  std::shared_ptr<Allocation> allocate(uint64_t size);

 private:
  struct IdlePages {
    std::mutex mutex;
    std::shared_ptr<Allocation> pages;

    std::shared_ptr<Allocation> exchange(std::shared_ptr<Allocation> next);
  };

  std::shared_ptr<IdlePages> idle_pages_for(uint64_t size);

  std::mutex mutex_;
  /// The allocations of each size own its entry.
  std::map<uint64_t, std::weak_ptr<IdlePages>> by_size_;
};

}  // namespace towline::pooling
