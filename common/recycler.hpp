#pragma once

#include <memory>
#include <memory_resource>
#include <utility>

namespace towline {

/// Returns the memory resource for the small objects of the data path, such as events and I/O
/// lists. It keeps freed blocks for reuse, so work that repeats stops calling the heap. The
/// transport and storage/tensor use it, from any thread.
std::pmr::memory_resource* recycler();

template <class T, class... Arguments>
std::shared_ptr<T> make_recycled(Arguments&&... arguments) {
  return std::allocate_shared<T>(std::pmr::polymorphic_allocator<T>(recycler()),
                                 std::forward<Arguments>(arguments)...);
}

}  // namespace towline
