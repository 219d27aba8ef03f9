#include <unistd.h>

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
