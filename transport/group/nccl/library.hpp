#pragma once

#include <nccl.h>

#include <towline/common/shared_library.hpp>

namespace towline::nccl {

/// The functions of libnccl, which is loaded at run time so that Towline works without it. In a
/// process that has loaded PyTorch, it is PyTorch's copy. Only communicator.cpp calls them, on the
/// thread that runs a collective.
struct NcclLibrary {
  SharedLibrary library{"libnccl.so.2", "NCCL 2.14"};
  TOWLINE_FUNCTION(get_version, ncclGetVersion);
  TOWLINE_FUNCTION(get_error_string, ncclGetErrorString);
  TOWLINE_FUNCTION(get_last_error, ncclGetLastError);
  TOWLINE_FUNCTION(get_unique_id, ncclGetUniqueId);
  TOWLINE_FUNCTION(init_rank, ncclCommInitRankConfig);
  TOWLINE_FUNCTION(get_async_error, ncclCommGetAsyncError);
  TOWLINE_FUNCTION(abort, ncclCommAbort);
  TOWLINE_FUNCTION(group_start, ncclGroupStart);
  TOWLINE_FUNCTION(group_end, ncclGroupEnd);
  TOWLINE_FUNCTION(send, ncclSend);
  TOWLINE_FUNCTION(receive, ncclRecv);
  TOWLINE_FUNCTION(all_reduce, ncclAllReduce);
};

/// Loads the library on first use. Throws NotFoundError when it is not installed.
const NcclLibrary& nccl_library();

/// Throws "NCCL cannot <action>: <reason>", unless the call has succeeded or is in progress.
void check(ncclResult_t result, std::string_view action);

}  // namespace towline::nccl
