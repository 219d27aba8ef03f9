#pragma once

// TOWLINE_ANYWHERE marks a kernel's arithmetic, which compiles both for a GPU and for the host. The
// headers that kernels.cu includes use it, and any thread may call such a function.

#ifdef __CUDACC__
#define TOWLINE_ANYWHERE __host__ __device__ inline
#else
#define TOWLINE_ANYWHERE inline
#endif
