#include <cstdlib>

#include <towline/transport/backend/signal_keeper.hpp>
#include <towline/transport/backends/libfabric/library.hpp>

namespace towline::libfabric {

const FabricLibrary& ofi() {
  static const FabricLibrary kLibrary = [] {
    const SignalKeeper signals;
    const FabricLibrary loaded;
    // libfabric takes this setting from nowhere else, and reads it at its first use.
    if (loaded.version() == kOldestInterface) ::setenv(kPassThrough, "1", 0);
    return loaded;
  }();
  return kLibrary;
}

std::string installed_release() {
  const uint32_t version = ofi().version();
  return text(FI_MAJOR(version), '.', FI_MINOR(version));
}

}  // namespace towline::libfabric
