#include <towline/common/shared_library.hpp>
#include <towline/transport/group/nccl/library.hpp>

namespace towline::nccl {
namespace {

Library load() {
  const SharedLibrary module("libnccl.so.2", "NCCL 2.14");
  Library library{};
  module.bind(library.get_version, "ncclGetVersion");
  module.bind(library.get_error_string, "ncclGetErrorString");
  module.bind(library.get_last_error, "ncclGetLastError");
  module.bind(library.get_unique_id, "ncclGetUniqueId");
  module.bind(library.init_rank, "ncclCommInitRankConfig");
  module.bind(library.get_async_error, "ncclCommGetAsyncError");
  module.bind(library.abort, "ncclCommAbort");
  module.bind(library.group_start, "ncclGroupStart");
  module.bind(library.group_end, "ncclGroupEnd");
  module.bind(library.send, "ncclSend");
  module.bind(library.receive, "ncclRecv");
  module.bind(library.all_reduce, "ncclAllReduce");
  return library;
}

}  // namespace

const Library& Library::get() {
  static const Library kLibrary = load();
  return kLibrary;
}

void check(ncclResult_t result, std::string_view action) {
  if (result == ncclSuccess || result == ncclInProgress) return;
  const Library& library = Library::get();
  const char* detail = library.get_last_error(nullptr);
  const bool detailed = detail != nullptr && *detail != '\0';
  throw Error(result == ncclRemoteError ? Code::kConnection : Code::kResource,
              text("NCCL cannot ", action, ": ", library.get_error_string(result),
                   detailed ? ": " + printable(detail) : ""));
}

}  // namespace towline::nccl
