#pragma once

#include <array>
#include <mutex>
#include <utility>

#include <towline/transport/backend/backend.hpp>

namespace towline {

/// Host memory that the legs of a connection's split transfers pass through. It is allocated on
/// first use, and prepared for the link once for each direction. Staging owns one, and a
/// ReorderBuffer is one. Any thread may use it.
class BounceBuffer {
 public:
  /// Returns the whole buffer, as a batch with no plan that `link` has prepared. The first call
  /// gets the memory from `allocate`. The first call for each direction may block, to register.
  template <class Allocate>
  std::shared_ptr<const Batch> prepared(Direction direction, Link& link, const Allocate& allocate) {
    const auto index = static_cast<size_t>(direction);
    if (auto known = find(index)) return known;
    const std::scoped_lock preparing(preparing_);
    if (auto known = find(index)) return known;
    const auto other = find(1 - index);
    const auto made =
        std::make_shared<Batch>(direction, GrantId{}, other ? other->local : allocate(), Plan());
    link.prepare(*made);
    const std::scoped_lock lock(mutex_);
    if (!closed_) batches_.at(index) = made;
    return made;
  }

  /// Drops the memory, which is freed once no transfer holds it.
  void close() {
    std::unique_lock lock(mutex_);
    closed_ = true;
    const auto dropped = std::exchange(batches_, {});
    lock.unlock();
  }

 private:
  std::shared_ptr<const Batch> find(size_t index) {
    const std::scoped_lock lock(mutex_);
    return batches_.at(index);
  }

  /// This lock is held while a batch is made, which can be slow.
  std::mutex preparing_;
  std::mutex mutex_;
  bool closed_ = false;
  /// The batch for each direction. Both cover the same memory.
  std::array<std::shared_ptr<const Batch>, 2> batches_;
};

}  // namespace towline
