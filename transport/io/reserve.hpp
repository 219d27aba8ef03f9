#pragma once

#include <memory>
#include <memory_resource>
#include <utility>

namespace towline {

/// Memory for the records that a transfer needs in order to end: a loop's tasks, and what a NIC or
/// a device has been given. It comes from the recycler, and when the heap has run out, from 1 MiB
/// that was set aside. New work must not draw on it. Any thread may use it.
std::pmr::memory_resource* reserve();

template <class T, class... Arguments>
std::shared_ptr<T> make_in_reserve(Arguments&&... arguments) {
  return std::allocate_shared<T>(std::pmr::polymorphic_allocator<T>(reserve()),
                                 std::forward<Arguments>(arguments)...);
}

}  // namespace towline
