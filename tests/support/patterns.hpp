#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <towline/storage/layout/tensor_set.hpp>

// These functions make, fill and check test tensors, which are made on the `test_device`.

namespace towline::test {

/// Returns byte tensors "t0", "t1"... of these sizes, each in its own allocation, filled from
/// `seed`.
TensorSet scattered(const std::vector<int64_t>& sizes, uint64_t seed = 0);

/// Returns the same tensors as `scattered`, but in one allocation.
TensorSet packed(const std::vector<int64_t>& sizes, uint64_t seed = 0);

/// Returns one tensor "t0", in one allocation.
TensorSet shaped(Dims shape, uint64_t seed = 0, std::string_view dtype = "uint8");

/// Returns one tensor "t0" at the start of memory from the stand-in driver's cuMemCreate.
TensorSet created(uint64_t size, uint64_t seed, bool is_exportable = true);

/// Returns the same tensors if they are in host memory, and otherwise a copy there.
TensorSet on_host(const TensorSet& tensors);

/// Gives every byte a value that depends on `seed`, its tensor's name and its position.
/// A seed of 0 gives zeros.
void fill(const TensorSet& tensors, uint64_t seed);

/// Returns true if every byte is as `fill` leaves it.
bool holds(const TensorSet& tensors, uint64_t seed);

}  // namespace towline::test
