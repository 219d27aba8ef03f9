#include <towline/transport/backends/libfabric/endpoint.hpp>
#include <towline/transport/backends/libfabric/socket_cutter.hpp>

namespace towline::libfabric {

namespace {

FabricHandle<fid_ep> open_endpoint(const FabricDomain& domain) {
  fid_ep* made = nullptr;
  domain.check(fi_endpoint(domain.handle(), &domain.info(), &made, nullptr), "make an endpoint");
  return FabricHandle<fid_ep>(made);
}

/// A provider that lacks the option counts as having taken it.
int set_option(fid_ep* endpoint, int option, auto value) {
  const int result = fi_setopt(&endpoint->fid, FI_OPT_ENDPOINT, option, &value, sizeof value);
  return result == -FI_ENOPROTOOPT || result == -FI_ENOSYS ? 0 : result;
}

}  // namespace

void FabricEndpoint::check_gpudirect(const FabricDomain& domain) {
  domain.check(
      set_option(open_endpoint(domain).get(), FI_OPT_FI_HMEM_P2P, int{FI_HMEM_P2P_REQUIRED}),
      "use GPUDirect");
}

FabricEndpoint::FabricEndpoint(FabricDomain& domain) : domain_(domain) {
  // EFA does not guard a completion queue against overruns, so it has room for both queues.
  WithLaterFields<fi_cq_attr> queue;
  queue.fields.size = 2 * kQueueDepth;
  queue.fields.format = FI_CQ_FORMAT_CONTEXT;
  queue.fields.wait_obj = FI_WAIT_NONE;
  fid_cq* completions = nullptr;
  domain.check(fi_cq_open(domain.handle(), &queue.fields, &completions, nullptr),
               "make a completion queue");
  completions_.reset(completions);

  WithLaterFields<fi_av_attr> table;
  table.fields.type = FI_AV_TABLE;
  table.fields.count = 32;
  fid_av* peers = nullptr;
  domain.check(fi_av_open(domain.handle(), &table.fields, &peers, nullptr),
               "make an address vector");
  peers_.reset(peers);

  endpoint_ = open_endpoint(domain);
  fid_ep* made = endpoint_.get();
  domain.check(fi_ep_bind(made, &completions->fid, FI_TRANSMIT | FI_RECV), "bind an endpoint");
  domain.check(fi_ep_bind(made, &peers->fid, 0), "bind an endpoint");
  // With no event queue, `efa` aborts the process when a packet of its own fails.
  if (domain.info().fabric_attr->prov_name == std::string_view("efa")) {
    WithLaterFields<fi_eq_attr> wanted;
    wanted.fields.wait_obj = FI_WAIT_NONE;
    fid_eq* events = nullptr;
    domain.check(fi_eq_open(domain.fabric(), &wanted.fields, &events, nullptr),
                 "make an event queue");
    events_.reset(events);
    domain.check(fi_ep_bind(made, &events->fid, 0), "bind an endpoint");
  }
  // EFA makes the queue pair here, and a device has few of them.
  if (const int result = fi_enable(made); result != 0) {
    domain.check(result,
                 text("start one of at most ", domain.info().domain_attr->ep_cnt, " endpoints"));
  }

  size_t size = FI_NAME_MAX;
  address_.resize(size);
  domain.check(fi_getname(&made->fid, address_.data(), &size), "name an endpoint");
  address_.resize(size);
}

fi_addr_t FabricEndpoint::add_peer(const std::string& address) {
  if (address.size() != address_.size()) {
    throw MismatchError("the peer's addresses are of another kind than those of ", domain_.name());
  }
  fi_addr_t number = FI_ADDR_NOTAVAIL;
  const int added = fi_av_insert(peers_.get(), address.data(), 1, &number, 0, nullptr);
  domain_.check(added == 0 ? -FI_EADDRNOTAVAIL : added, "use the peer's address");
  return number;
}

std::span<const fi_cq_entry> FabricEndpoint::poll(std::span<fi_cq_entry> into) {
  const ssize_t count = fi_cq_read(completions_.get(), into.data(), into.size());
  if (count >= 0) return into.first(count);
  if (count == -FI_EAGAIN) {
    check_events();
    return {};
  }
  WithLaterFields<fi_cq_err_entry> entry;
  fi_cq_err_entry& failed = entry.fields;
  if (count != -FI_EAVAIL || fi_cq_readerr(completions_.get(), &failed, 0) != 1) {
    throw ConnectionError("cannot poll ", domain_.name(), ": ",
                          ofi().strerror(static_cast<int>(-count)));
  }
  std::string reason = ofi().strerror(failed.err);
  std::array<char, 256> buffer{};
  const char* detail = failed.prov_errno == 0
                           ? nullptr
                           : fi_cq_strerror(completions_.get(), failed.prov_errno, failed.err_data,
                                            buffer.data(), buffer.size());
  if (detail != nullptr && detail != reason) reason += text(" (", printable(detail), ")");
  throw ConnectionError("a request failed on ", domain_.name(), ": ", reason);
}

void FabricEndpoint::check_events() {
  uint32_t kind = 0;
  fi_eq_entry event{};
  if (!events_ || fi_eq_read(events_.get(), &kind, &event, sizeof event, 0) != -FI_EAVAIL) return;
  WithLaterFields<fi_eq_err_entry> entry;
  fi_eq_readerr(events_.get(), &entry.fields, 0);
  throw ConnectionError("the provider's own traffic failed on ", domain_.name(), ": ",
                        ofi().strerror(entry.fields.err));
}

void FabricEndpoint::close() {
  std::optional<SocketCutter> sockets;
  const uint32_t format = domain_.info().addr_format;
  if (endpoint_ && (format == FI_SOCKADDR_IN || format == FI_SOCKADDR_IN6)) {
    // A poll serves only so many of the domain's sockets, so it can take several to reach these.
    constexpr int kMostPolls = 256;
    sockets.emplace(address_);
    for (int polls = 0; polls < kMostPolls && sockets->any_open(); ++polls) {
      fi_cq_entry ignored{};
      fi_cq_read(completions_.get(), &ignored, 1);
    }
  }
  endpoint_.reset();
  events_.reset();
  peers_.reset();
  completions_.reset();
}

}  // namespace towline::libfabric
