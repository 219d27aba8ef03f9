#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include <towline/common/parse.hpp>
#include <towline/common/system.hpp>
#include <towline/transport/backend/device_sample.hpp>
#include <towline/transport/backend/locked_memory.hpp>
#include <towline/transport/backends/ucx/context.hpp>

namespace towline::ucx {
namespace {

constexpr uint64_t kLeastLocked = 32 * kMiB;

struct TransportSelection {
  std::string devices;
  std::string transports;
  bool rdma = false;
};

bool exists(const std::string& path) { return ::access(path.c_str(), F_OK) == 0; }

/// Releases before 1.19 put and get a GPU's memory only under one CUDA context, or mistake it for
/// host memory.
bool handles_gpus() {
  unsigned major = 0;
  unsigned minor = 0;
  unsigned patch = 0;
  ucp().get_version(&major, &minor, &patch);
  return std::pair(major, minor) >= std::pair(1U, 19U);
}

/// Chooses UCX's devices, because by default it would listen on every interface. If no device is
/// named it gets none, and reaches only this host, through shared memory.
TransportSelection select_transports(const AgentOptions& options) {
  const std::string wanted = options.nic.empty() ? environment("UCX_NET_DEVICES") : options.nic;
  TransportSelection selection{{}, environment("UCX_TLS")};
  bool& rdma = selection.rdma;
  bool sockets = false;
  for (std::string name : split_list(wanted)) {
    if (exists("/sys/class/infiniband/" + name)) name += ":1";
    const bool has_port = name.find(':') != std::string::npos;
    rdma |= has_port || name == "all";
    sockets |= !has_port;
    selection.devices += text(selection.devices.empty() ? "" : ",", name);
  }
  if (selection.transports.empty()) {
    selection.transports = rdma ? (sockets ? "rc,tcp" : "rc") : (sockets ? "tcp" : "sysv");
    // It is only through this transport that UCX knows a GPU's memory.
    if (rdma && options.gpu_path != "staged" && exists("/dev/nvidiactl") && handles_gpus()) {
      selection.transports += ",cuda_copy";
    }
  }
  return selection;
}

/// Returns the number of devices over which UCX splits a put or a get, or nothing if this release
/// has no such setting.
std::optional<size_t> rma_rails(const ucp_config_t* config) {
  char* printed = nullptr;
  size_t size = 0;
  FILE* stream = ::open_memstream(&printed, &size);
  if (stream == nullptr) throw std::bad_alloc();
  ucp().config_print(config, stream, nullptr, UCS_CONFIG_PRINT_CONFIG);
  const bool whole = std::fclose(stream) == 0;
  const std::unique_ptr<char, void (*)(void*)> owned(printed, std::free);
  if (!whole) throw std::bad_alloc();
  constexpr std::string_view kName = "UCX_MAX_RMA_RAILS=";
  std::string_view rest(printed, size);
  const size_t at = rest.find(kName);
  if (at == std::string_view::npos) return std::nullopt;
  rest.remove_prefix(at + kName.size());
  return to_number<size_t>(rest.substr(0, rest.find('\n')));
}

/// Has UCX use every device that was named, where by default it uses one. A number that the user
/// has given to UCX stands. Returns the words to add to the description.
std::string spread_over(const std::vector<std::string>& devices, ucp_config_t* config) {
  // UCX has room for only so many lanes on an endpoint.
  constexpr size_t kMostRails = 8;
  const size_t wanted =
      std::ranges::count(devices, "all") > 0 ? kMostRails : std::min(devices.size(), kMostRails);
  if (wanted < 2) return {};
  if (rma_rails(config) == 1 && environment("UCX_MAX_RMA_RAILS").empty() &&
      environment("UCX_MAX_RMA_LANES").empty()) {
    to_status(ucp().config_modify(config, "MAX_RMA_RAILS", text(wanted).c_str()),
              "set MAX_RMA_RAILS")
        .check();
  }
  const std::optional<size_t> rails = rma_rails(config);
  return rails ? text(", up to ", *rails, " at once") : ", of which this release uses one";
}

uint64_t or_else(uint64_t setting, uint64_t otherwise) {
  return setting == 0 ? otherwise : setting;
}

}  // namespace

UcxContext::UcxContext(const AgentOptions& options, Counters& counters)
    : options_(options),
      counters_(counters),
      max_message_(or_else(options.max_message_size, Backlog::kSliceBytes)),
      registrations_(
          [this](Region region, Access access, Device* gpu) { return map(region, access, gpu); },
          or_else(options.max_region_size, UINT64_MAX), RemoteBounds::kLoose) {
  const auto [devices, transports, rdma] = select_transports(options);
  rdma_ = rdma;
  const std::string path =
      printable(text(transports, " on ", devices.empty() ? "this host" : devices));
  description_ = text("UCX ", ucp().get_version_string(), ", ", path);

  // When UCX cannot lock its own buffers, it fails in ways that name no cause.
  if (const auto limit = rdma ? locked_memory_limit() : std::nullopt;
      limit && *limit < kLeastLocked) {
    throw ResourceError("cannot register ", format_bytes(kLeastLocked),
                        " for UCX's own buffers: ", describe_locked_memory_limit(*limit));
  }

  ucp_config_t* read = nullptr;
  to_status(ucp().config_read(nullptr, nullptr, &read), "read its settings").check();
  const UcxHandle<ucp_config_t> config(read);
  const auto set = [&](const char* name, const std::string& value) {
    to_status(ucp().config_modify(config.get(), name, value.c_str()), text("set ", name)).check();
  };
  set("NET_DEVICES", devices);
  set("TLS", transports);
  description_ += spread_over(split_list(devices), config.get());
  // Without this setting, an endpoint that reports failures cannot use shared memory.
  if (transports == "sysv") set("MM_ERROR_HANDLING", "y");
  // Puts and gets need few buffers, and by default each peer's worker would pin 70 MiB of them.
  for (const char* name : {"IB_RX_QUEUE_LEN", "IB_RX_BUFS_GROW", "IB_TX_BUFS_GROW"}) {
    if (rdma && environment(text("UCX_", name)).empty()) set(name, "256");
  }
  // Towline never connects by socket address, but the default would open the RDMA CM device.
  set("SOCKADDR_TLS_PRIORITY", "tcp");

  ucp_params_t wanted{};
  wanted.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED;
  wanted.features = UCP_FEATURE_RMA | UCP_FEATURE_WAKEUP;
  wanted.mt_workers_shared = 1;
  ucp_context_h made = nullptr;
  to_status(ucp().init_version(UCP_API_MAJOR, UCP_API_MINOR, &wanted, config.get(), &made),
            "start " + path)
      .check();
  handle_ = UcxHandle<ucp_context>(made);
}

std::string UcxContext::probe_gpudirect(Device& gpu) const {
  if (!rdma_) throw NotFoundError("it has no RDMA device");
  if (!handles_gpus()) throw ResourceError("that takes UCX 1.19 or later");
  ucp_context_attr_t found{};
  found.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES;
  to_status(ucp().context_query(handle_.get(), &found), "list its memory types").check();
  if ((found.memory_types & UCS_BIT(UCS_MEMORY_TYPE_CUDA)) == 0) {
    throw ResourceError("this UCX has no CUDA support, or UCX_TLS leaves out cuda_copy");
  }
  // Without either, UCX would still map the memory, and then copy it through small buffers.
  const bool dma_buf = static_cast<bool>(gpu.offer_to_nic(sample_of(gpu)));
  if (!dma_buf && !exists("/sys/module/nvidia_peermem")) {
    throw ResourceError("there is no dma-buf, and nvidia-peermem is not loaded");
  }
  map(sample_of(gpu), Access::kRemoteWrite, &gpu);
  // UCX does not say whether it used the means that it has.
  return text("UCX has ", dma_buf ? "dma-buf" : "peer memory", " to use");
}

std::shared_ptr<void> UcxContext::map(Region region, Access access, Device* gpu) const {
  const std::shared_ptr<void> entered = gpu != nullptr ? gpu->enter() : nullptr;
  ucp_mem_map_params_t wanted{};
  wanted.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                      UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE;
  wanted.address = region.pointer();
  wanted.length = region.size;
  wanted.memory_type = gpu != nullptr ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST;
  auto made = std::make_unique<UcxMapping>();
  const Status mapped = to_status(ucp().mem_map(handle_.get(), &wanted, &made->memory),
                                  text("register ", format_bytes(region.size)));
  if (const auto limit = mapped.ok() || gpu != nullptr ? std::nullopt : locked_memory_limit()) {
    throw ResourceError(mapped.message(), "; ", describe_locked_memory_limit(*limit));
  }
  mapped.check();
  ++counters_.registrations;
  const std::shared_ptr<UcxMapping> mapping(made.release(), [context = handle_](UcxMapping* spent) {
    ucp().mem_unmap(context.get(), std::unique_ptr<UcxMapping>(spent)->memory);
  });
  if (access == Access::kRemoteRead || access == Access::kRemoteWrite) {
    void* packed = nullptr;
    size_t size = 0;
    to_status(ucp().rkey_pack(handle_.get(), mapping->memory, &packed, &size), "pack a key")
        .check();
    const std::shared_ptr<void> buffer(packed, ucp().rkey_buffer_release);
    mapping->packed_key.assign(static_cast<const char*>(packed), size);
  }
  return mapping;
}

}  // namespace towline::ucx
