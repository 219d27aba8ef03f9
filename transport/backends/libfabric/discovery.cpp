#include <algorithm>
#include <cstring>

#include <towline/common/parse.hpp>
#include <towline/transport/backend/backend.hpp>
#include <towline/transport/backends/libfabric/discovery.hpp>

namespace towline::libfabric {
namespace {

constexpr std::string_view kDirect = "efa-direct";

struct FabricCandidate {
  std::string_view fabric;
  bool with_gpus = false;

  bool is_efa() const { return fabric.starts_with("efa"); }
};

// On `efa-direct` the device does all the work, but not every EFA device or release can.
constexpr auto kCandidates =
    std::to_array<FabricCandidate>({{kDirect, true}, {kDirect}, {"efa", true}, {"efa"}, {"tcp"}});

char* copy_for_libfabric(std::string_view name) {
  char* copy = ::strndup(name.data(), name.size());
  if (copy == nullptr) throw std::bad_alloc();
  return copy;
}

FabricHandle<fi_info> duplicate(const fi_info* info) {
  FabricHandle<fi_info> copy(ofi().dupinfo(info));
  if (!copy) throw std::bad_alloc();
  return copy;
}

/// Asks only for what EFA offers, whatever the provider, so that every provider runs the same code.
FabricHandle<fi_info> hints_for(const FabricCandidate& candidate) {
  FabricHandle<fi_info> hints = duplicate(nullptr);
  hints->fabric_attr->prov_name = copy_for_libfabric(candidate.is_efa() ? "efa" : "tcp");
  if (candidate.fabric == kDirect) hints->fabric_attr->name = copy_for_libfabric(kDirect);
  hints->ep_attr->type = FI_EP_RDM;
  hints->caps = FI_RMA | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
  // Without FI_LOCAL_COMM, `efa` loops through the device on one host. It would otherwise copy
  // straight between processes, which no closed endpoint can stop.
  if (candidate.is_efa()) hints->caps |= FI_REMOTE_COMM;
  // No request carries data for a completion queue, so FI_RX_CQ_DATA demands nothing.
  hints->mode = FI_CONTEXT | FI_CONTEXT2 | FI_RX_CQ_DATA;
  hints->tx_attr->op_flags = FI_DELIVERY_COMPLETE;
  // The fabric `efa` pins a buffer for each entry of these queues, which are long by default.
  hints->tx_attr->size = hints->rx_attr->size = kQueueDepth;
  fi_domain_attr& domain = *hints->domain_attr;
  domain.threading = FI_THREAD_SAFE;
  domain.data_progress = FI_PROGRESS_MANUAL;
  domain.av_type = FI_AV_TABLE;
  domain.mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
  if (candidate.with_gpus) {
    hints->caps |= FI_HMEM;
    domain.mr_mode |= FI_MR_HMEM;
  }
  return hints;
}

/// Release 1.17 offers such endpoints on `tcp` only through the layer `ofi_rxm`. That layer crashes
/// when a peer hangs up in mid-request, unless it passes requests straight through. The provider
/// `net` of 1.17 also crashes, and is therefore no candidate.
bool survives_closing(const fi_info& info) {
  return info.fabric_attr->prov_name == std::string_view("tcp") ||
         info.ep_attr->protocol == FI_PROTO_RXM_TCP;
}

/// Lists each device once. An interface with several addresses gets the provider's first choice.
FabricChoice list_devices(const FabricCandidate& candidate) {
  fi_info* first = nullptr;
  const int result = ofi().getinfo(std::min(ofi().version(), kNewestInterface), nullptr, nullptr, 0,
                                   hints_for(candidate).get(), &first);
  if (result == -FI_ENODATA) return {};
  if (result != 0) throw ResourceError("libfabric cannot list devices: ", ofi().strerror(-result));
  const FabricHandle<fi_info> list(first);
  FabricChoice found{std::string(candidate.fabric), {}};
  if (first->ep_attr->protocol == FI_PROTO_RXM_TCP) found.fabric = first->fabric_attr->prov_name;
  for (const fi_info* info = first; info != nullptr; info = info->next) {
    if (!candidate.is_efa() && !survives_closing(*info)) continue;
    if ((info->fabric_attr->name == kDirect) != (candidate.fabric == kDirect)) continue;
    constexpr std::string_view kSuffix = "-rdm";
    std::string_view name = info->domain_attr->name;
    if (candidate.is_efa() && name.ends_with(kSuffix)) name.remove_suffix(kSuffix.size());
    if (std::ranges::find(found.devices, name, &OfferedDevice::name) != found.devices.end())
      continue;
    found.devices.push_back({std::string(name), duplicate(info)});
  }
  return found;
}

}  // namespace

std::string FabricChoice::describe() const {
  std::string names;
  for (const OfferedDevice& device : devices) names += text(names.empty() ? "" : ", ", device.name);
  if (devices.size() > 4) names = text(devices.size(), " devices");
  return text("release ", installed_release(), ", ", fabric, " on ", names);
}

FabricChoice choose_fabric(const AgentOptions& options) {
  if (ofi().version() < kOldestInterface) {
    throw ResourceError("libfabric ", installed_release(), " is too old (it takes 1.17 or later)");
  }
  std::vector<std::string> wanted = split_list(options.nic);
  if (wanted.size() > LinkSetup::kSlots) {
    throw InvalidArgumentError("`nic` lists more than ", LinkSetup::kSlots, " devices");
  }
  const bool only_efa = std::erase(wanted, "efa") > 0;
  std::set<std::string> offered;
  for (const FabricCandidate& candidate : kCandidates) {
    if (only_efa && candidate.fabric != "efa") continue;
    if (candidate.with_gpus && options.gpu_path == "staged") continue;
    FabricChoice all = list_devices(candidate);
    if (all.devices.empty()) continue;
    if (wanted.empty() && candidate.is_efa()) return all;
    if (wanted.empty()) wanted = {"lo"};
    FabricChoice chosen{all.fabric, {}};
    for (const std::string& name : wanted) {
      const auto found = std::ranges::find(all.devices, name, &OfferedDevice::name);
      if (found != all.devices.end())
        chosen.devices.push_back({name, duplicate(found->info.get())});
    }
    if (chosen.devices.size() == wanted.size()) return chosen;
    for (const OfferedDevice& device : all.devices) offered.insert(device.name);
  }
  if (only_efa && offered.empty())
    throw ResourceError("libfabric ", installed_release(), " offers no EFA device");
  std::string names;
  for (const std::string& name : offered) names += text(names.empty() ? "" : ", ", name);
  throw ResourceError("no provider of libfabric ", installed_release(), " has ",
                      quote(options.nic.empty() ? "lo" : options.nic), " (it offers ",
                      names.empty() ? "none" : names, ")",
                      names.empty() && ofi().version() == kOldestInterface
                          ? text("; over sockets, this release needs ", kPassThrough, "=1")
                          : "");
}

}  // namespace towline::libfabric
