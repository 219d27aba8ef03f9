#pragma once

#include <nccl.h>

#include <string_view>

namespace towline::nccl {

/// The functions of libnccl, which is loaded at run time so that Towline works without it. In a
/// process that has loaded PyTorch, it is PyTorch's copy. Only communicator.cpp calls them, on the
/// thread that runs a collective.
struct NcclLibrary {
  NcclLibrary();

  decltype(&ncclGetVersion) get_version;
  decltype(&ncclGetErrorString) get_error_string;
  decltype(&ncclGetLastError) get_last_error;
  decltype(&ncclGetUniqueId) get_unique_id;
  decltype(&ncclCommInitRankConfig) init_rank;
  decltype(&ncclCommGetAsyncError) get_async_error;
  decltype(&ncclCommAbort) abort;
  decltype(&ncclGroupStart) group_start;
  decltype(&ncclGroupEnd) group_end;
  decltype(&ncclSend) send;
  decltype(&ncclRecv) receive;
  decltype(&ncclAllReduce) all_reduce;
};

/// Loads the library on first use. Throws NotFoundError when it is not installed.
const NcclLibrary& nccl_library();

/// Throws "NCCL cannot <action>: <reason>", unless the call has succeeded or is in progress.
void check(ncclResult_t result, std::string_view action);

}  // namespace towline::nccl
