#pragma once

#include <towline/storage/memory/device.hpp>

namespace towline {

/// Some of a device's memory, for backends to probe with. It is kept, since freeing it would wait
/// for the device. From any thread.
Region sample_of(Device& device);

}  // namespace towline
