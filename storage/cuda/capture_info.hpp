#pragma once

#include <cuda.h>

// CUDA 13's header hides this version of the call, which is the one that every driver has. Driver
// loads it, and any thread may call it.
// NOLINTNEXTLINE(readability-identifier-naming,readability-redundant-declaration)
extern "C" CUresult cuStreamGetCaptureInfo_v2(CUstream, CUstreamCaptureStatus*, cuuint64_t*,
                                              CUgraph*, const CUgraphNode**, size_t*);
