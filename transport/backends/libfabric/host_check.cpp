#include <filesystem>

#include <towline/common/system.hpp>
#include <towline/transport/backends/factories.hpp>
#include <towline/transport/backends/libfabric/discovery.hpp>

namespace towline::libfabric {
namespace {

/// Counts the RDMA devices whose driver is `efa`. Like rdma-core, it heeds SYSFS_PATH.
size_t count_efa_devices() {
  namespace fs = std::filesystem;
  const std::string moved = environment("SYSFS_PATH");
  std::error_code absent;
  size_t count = 0;
  for (const fs::directory_entry& device : fs::directory_iterator(
           fs::path(moved.empty() ? "/sys" : moved) / "class/infiniband", absent)) {
    if (fs::read_symlink(device.path() / "device/driver", absent).filename() == "efa") ++count;
  }
  return count;
}

}  // namespace

Findings check_host(const AgentOptions& options) {
  using enum Finding::Verdict;
  const size_t efa_devices = count_efa_devices();
  const bool asked = options.backend == "libfabric";
  if (!asked && efa_devices == 0) return {};

  Findings found;
  const std::string devices = text(efa_devices, efa_devices == 1 ? " device" : " devices");
  if (!asked) {
    found.push_back({kNote, "EFA",
                     text("this host has ", devices,
                          ", which only the backend libfabric uses; auto does not take it, since "
                          "it has not run on EFA"),
                     "set the backend to libfabric on both sides (TOWLINE_BACKEND=libfabric)"});
  }
  AgentOptions wanted = options;
  if (!asked) wanted.nic.clear();
  const Status status = attempt([&] {
    const FabricChoice choice = choose_fabric(wanted);
    if (efa_devices > 0 && wanted.nic.empty() && !choice.is_efa()) {
      throw ResourceError("libfabric ", installed_release(),
                          " offers none of this host's EFA devices");
    }
    found.push_back({kFine, "libfabric", choice.describe()});
    if (wanted.nic.empty() && !choice.is_efa()) {
      found.push_back({kNote, "libfabric", "there is no EFA device, so it reaches only this host",
                       "name an interface in nic, or use tcp"});
    }
  });
  if (status.ok()) return found;
  std::string mend;
  if (efa_devices > 0) {
    mend =
        "install AWS's EFA software, put /opt/amazon/efa/lib on the loader's path, and let this "
        "user open /dev/infiniband/*";
  } else if (status.code() == Code::kNotFound) {
    mend = "install libfabric 1.17 or later (on Debian or Ubuntu, libfabric1)";
  }
  found.push_back({asked ? kProblem : kNote, "libfabric", status.message(), mend});
  return found;
}

}  // namespace towline::libfabric
