#include <towline/common/shared_library.hpp>
#include <towline/transport/group/nccl/library.hpp>

namespace towline::nccl {

NcclLibrary::NcclLibrary() {
  const SharedLibrary module("libnccl.so.2", "NCCL 2.14");
  module.bind(get_version, "ncclGetVersion");
  module.bind(get_error_string, "ncclGetErrorString");
  module.bind(get_last_error, "ncclGetLastError");
  module.bind(get_unique_id, "ncclGetUniqueId");
  module.bind(init_rank, "ncclCommInitRankConfig");
  module.bind(get_async_error, "ncclCommGetAsyncError");
  module.bind(abort, "ncclCommAbort");
  module.bind(group_start, "ncclGroupStart");
  module.bind(group_end, "ncclGroupEnd");
  module.bind(send, "ncclSend");
  module.bind(receive, "ncclRecv");
  module.bind(all_reduce, "ncclAllReduce");
}

const NcclLibrary& nccl_library() {
  static const NcclLibrary kLibrary;
  return kLibrary;
}

void check(ncclResult_t result, std::string_view action) {
  if (result == ncclSuccess || result == ncclInProgress) return;
  const NcclLibrary& library = nccl_library();
  const char* detail = library.get_last_error(nullptr);
  const bool detailed = detail != nullptr && *detail != '\0';
  throw Error(result == ncclRemoteError ? Code::kConnection : Code::kResource,
              text("NCCL cannot ", action, ": ", library.get_error_string(result),
                   detailed ? ": " + printable(detail) : ""));
}

}  // namespace towline::nccl
