#pragma once

#include <sys/eventfd.h>

#include <deque>
#include <mutex>
#include <optional>

#include <towline/common/descriptor.hpp>

namespace towline::test::fabric {

/// Events behind a descriptor that is readable while any wait. Completion channels and device
/// contexts each have one. Any thread may use it.
template <class Event>
class EventQueue {
 public:
  int descriptor() const { return readable_.get(); }

  void push(const Event& event) {
    const std::scoped_lock lock(mutex_);
    events_.push_back(event);
    ::eventfd_write(readable_.get(), 1);
  }

  std::optional<Event> pop() {
    const std::scoped_lock lock(mutex_);
    if (events_.empty()) return std::nullopt;
    const Event first = events_.front();
    events_.pop_front();
    clear_if_empty();
    return first;
  }

  void erase(const Event& event) {
    const std::scoped_lock lock(mutex_);
    if (std::erase(events_, event) > 0) clear_if_empty();
  }

 private:
  void clear_if_empty() {
    eventfd_t count = 0;
    if (events_.empty()) ::eventfd_read(readable_.get(), &count);
  }

  const Descriptor readable_{::eventfd(0, EFD_CLOEXEC)};
  std::mutex mutex_;
  std::deque<Event> events_;
};

}  // namespace towline::test::fabric
