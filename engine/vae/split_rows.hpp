#pragma once

#include <ATen/core/Tensor.h>

#include <towline/engine/vae/plan.hpp>
#include <towline/transport/group.hpp>

// These collectives move the rows of a tensor that is split among a group's ranks. The rows are its
// second-last dimension. The operators and the Python rules call them on the model's thread. They
// use only `Group::exchange`, so inside `Group::run_queued` none of them waits for a GPU.

namespace towline::vae {

/// Rank `r` holds the rows from `bounds[r]` up to `bounds[r + 1]`. The first bound is 0.
using Bounds = std::vector<int64_t>;

inline Range rows_of(const Bounds& bounds, int rank) {
  return {bounds[rank], bounds[rank + 1] - bounds[rank]};
}
std::vector<Range> bands_of(const Bounds& bounds);

/// One rank's part of a tensor.
struct SplitRows {
  at::Tensor mine;
  Bounds bounds;
  /// If this is defined, `mine` is a view of it, and its other rows are free for a halo. Its first
  /// row stands for the whole tensor's row `padded_start`.
  at::Tensor padded = {};
  int64_t padded_start = 0;
};

std::vector<int64_t> with_rows(const at::Tensor& tensor, int64_t rows);

using TensorsByRank = std::map<int, at::Tensor>;

/// Works like `Group::exchange`, on tensors of any strides.
void exchange_tensors(const Group& group, const TensorsByRank& send, const TensorsByRank& receive,
                      const std::function<void()>& meanwhile = {});

/// Sends each rank those of its `wanted` rows that other ranks hold. `place_for` returns the
/// destination of a range of them. `meanwhile` runs while they travel.
void receive_rows(const Group& group, const SplitRows& input, const std::vector<Range>& wanted,
                  const std::function<at::Tensor(Range)>& place_for,
                  const std::function<void()>& meanwhile = {});

/// Gives each rank its `wanted` rows, wherever they lie. Rows outside the tensor are zeros. The
/// result is a view of this rank's part where it can be, and otherwise a copy.
at::Tensor fetch_rows(const Group& group, const SplitRows& input, const std::vector<Range>& wanted);

/// Gives every rank the whole tensor.
at::Tensor gather_rows(const Group& group, const SplitRows& input);

/// Returns the sum of the ranks' terms, which each rank adds up on its own device.
at::Tensor sum_over_ranks(const Group& group, const at::Tensor& term);

}  // namespace towline::vae
