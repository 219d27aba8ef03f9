#pragma once

#include <string>

#include <towline/common/error.hpp>
#include <towline/storage/memory/device.hpp>

#include "simulated/controls.hpp"

namespace towline::test {

/// Chooses where test tensors are made, here and in children that start later; or says why it
/// cannot.
///
///   ""           host memory
///   simulated    a HostDevice
///   gpudirect    a HostDevice whose memory the guest's NICs can register
///   standin      the CUDA layer, on the stand-in driver
///   cuda         a real GPU
///
/// A process can load only one of the last two.
Status use_memory(const std::string& kind);
const std::string& test_memory();
Device* test_device();
inline Location test_location() { return Location::on(test_device()); }

/// Loads a library from tests/simulated, and finds a function in it. It returns null if the library
/// was not built.
void* find_in_stand_in(const std::string& library, const char* function);
/// Returns the stand-in driver's controls. Call it only once "standin" is in use.
DriverControls& driver_controls();

}  // namespace towline::test
