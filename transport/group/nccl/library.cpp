#include <towline/transport/group/nccl/library.hpp>

namespace towline::nccl {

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
