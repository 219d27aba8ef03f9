#pragma once

#pragma GCC visibility push(default)
#include <cuda.h>

#include <towline/storage/cuda/capture_info.hpp>
#pragma GCC visibility pop

#include <towline/common/error.hpp>
#include <towline/common/units.hpp>

#include "simulated/controls.hpp"

// The files of the stand-in driver share these, on any thread.

namespace towline::test {

/// Runs a call's body, and turns what it throws into the driver's error.
template <class Body>
CUresult checked(const Body& body) {
  return attempt(body).ok() ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

// These implement the DriverControls of the same names.
std::shared_ptr<void> create_mappings(uint64_t count, bool is_exportable);
void replace_mapping(uint64_t address);

}  // namespace towline::test
