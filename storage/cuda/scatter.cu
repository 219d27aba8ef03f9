#include <towline/storage/cuda/scatter.hpp>

extern "C" __global__ void towline_scatter(const towline::cuda::TiledRun* table, uint64_t rows,
                                           uint64_t tiles) {
  for (uint64_t tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    towline::cuda::copy_tile(table, rows, tile, threadIdx.x, blockDim.x);
  }
}
