#pragma once

#include <memory_resource>

namespace towline {

/// Returns the allocator for what a transfer needs in order to end: a loop's tasks, and the lists
/// of work that a NIC or a device has been given. It draws on the recycler, and when the heap has
/// run out, on 1 MiB that was set aside. The loops and their tasks, `Channel`, `Listener`,
/// `Session` and the verbs and ucx links use it, from any thread. New work must not use it.
std::pmr::memory_resource* reserve();

}  // namespace towline
