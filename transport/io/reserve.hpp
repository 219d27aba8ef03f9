#pragma once

#include <memory_resource>

namespace towline {

/// Memory for the records that a transfer needs in order to end: a loop's tasks, and what a NIC or
/// a device has been given. It comes from the recycler, and when the heap has run out, from 1 MiB
/// that was set aside. New work must not draw on it. Any thread may use it.
std::pmr::memory_resource* reserve();

}  // namespace towline
