#include <towline/transport/backend/signal_keeper.hpp>
#include <towline/transport/backends/ucx/library.hpp>

namespace towline::ucx {

const UcxLibrary& ucp() {
  static const UcxLibrary kLibrary = [] {
    const SignalKeeper signals;
    return UcxLibrary();
  }();
  return kLibrary;
}

Status to_status(ucs_status_t status, std::string_view action, Code code) {
  if (status == UCS_OK) return {};
  return Status::of(code, "UCX cannot ", action, ": ", ucp().status_string(status));
}

}  // namespace towline::ucx
