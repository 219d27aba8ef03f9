#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <towline/storage/layout/tensor_set.hpp>

// The tensors are made on the `test_device`.

namespace towline::test {

/// Byte tensors "t0", "t1"... of these sizes, each an allocation of its own, filled from `seed`.
TensorSet scattered(const std::vector<int64_t>& sizes, uint64_t seed = 0);

/// The same tensors in one allocation.
TensorSet packed(const std::vector<int64_t>& sizes, uint64_t seed = 0);

/// One tensor "t0", in one allocation.
TensorSet shaped(Dims shape, uint64_t seed = 0, std::string_view dtype = "uint8");

/// The same tensors if they are in host memory, and else a copy there.
TensorSet on_host(const TensorSet& tensors);

/// Gives every byte a value that depends on `seed`, its tensor's name and its position.
/// A seed of 0 gives zeros.
void fill(const TensorSet& tensors, uint64_t seed);

/// Whether every byte is as `fill` leaves it.
bool holds(const TensorSet& tensors, uint64_t seed);

}  // namespace towline::test
