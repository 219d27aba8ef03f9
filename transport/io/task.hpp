#pragma once

#include <boost/function.hpp>

#include <concepts>
#include <memory>
#include <type_traits>

#include <towline/transport/io/reserve.hpp>

namespace towline {

/// A callable that any thread may post to a `Loop` or a `ThreadPool`. A lost task could leave a
/// transfer waiting for ever, so neither making nor copying one depends on the heap. A small body
/// is held in place, and a larger one is moved to the reserve, where the task's copies share it.
class Task {
 public:
  Task() = default;

  template <class Body>
    requires(!std::same_as<Body, Task> && std::invocable<Body&>)
  Task(Body body) {  // NOLINT(*-explicit-constructor, *-unnecessary-value-param)
    if constexpr (sizeof(Body) <= 3 * sizeof(void*) && std::is_nothrow_copy_constructible_v<Body>) {
      call_ = std::move(body);
    } else {
      const std::pmr::polymorphic_allocator<Body> allocator(reserve());
      call_ = [held = std::allocate_shared<Body>(allocator, std::move(body))] { (*held)(); };
    }
  }

  void operator()() const { call_(); }

 private:
  /// Unlike `std::function`, this holds a shared pointer and one more word without allocating.
  boost::function<void()> call_;
};

}  // namespace towline
