#include <cuda_fp16.h>

#include <towline/storage/cuda/scatter.hpp>
#include <towline/storage/cuda/sum.hpp>
#include <towline/storage/memory/change_elements.hpp>
#include <towline/storage/memory/reduce_elements.hpp>

extern "C" __global__ void towline_scatter(const towline::cuda::TiledRun* table, uint64_t rows,
                                           uint64_t tiles) {
  for (uint64_t tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    towline::cuda::copy_tile(table, rows, tile, threadIdx.x, blockDim.x);
  }
}

// Each block of threads writes one of the `sums`, so they need no clearing and may be on the host.
extern "C" __global__ void __launch_bounds__(1024)
    towline_sum(const unsigned char* bytes, uint64_t size, uint64_t* sums) {
  __shared__ unsigned long long total;
  if (threadIdx.x == 0) total = 0;
  __syncthreads();
  unsigned long long sum = towline::cuda::sum_share(
      bytes, size, blockIdx.x * blockDim.x + threadIdx.x, gridDim.x * blockDim.x);
  for (int lanes = warpSize / 2; lanes > 0; lanes /= 2) sum += __shfl_down_sync(~0U, sum, lanes);
  if (threadIdx.x % warpSize == 0) atomicAdd(&total, sum);
  __syncthreads();
  if (threadIdx.x == 0) sums[blockIdx.x] = total;
}

extern "C" __global__ void towline_reduce(towline::ReducedTerms terms) {
  towline::reducing::reduce_elements(terms, blockIdx.x * blockDim.x + threadIdx.x,
                                     gridDim.x * blockDim.x);
}

extern "C" __global__ void towline_compare(towline::ComparedArrays arrays) {
  towline::changing::compare_tiles(arrays, blockIdx.x * blockDim.x + threadIdx.x,
                                   gridDim.x * blockDim.x);
}

extern "C" __global__ void towline_add_changes(towline::AddedChanges changes) {
  towline::changing::add_listed(changes, blockIdx.x * blockDim.x + threadIdx.x,
                                gridDim.x * blockDim.x);
}
