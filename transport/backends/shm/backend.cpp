#include <sys/socket.h>

#include <towline/common/codec.hpp>
#include <towline/common/random.hpp>
#include <towline/transport/backends/factories.hpp>
#include <towline/transport/backends/shm/grant_view.hpp>
#include <towline/transport/backends/shm/peer_process.hpp>
#include <towline/transport/backends/shm/wire.hpp>
#include <towline/transport/backends/socket/stream_link.hpp>
#include <towline/transport/backends/socket/stream_target_endpoint.hpp>

namespace towline::shm {
namespace {

using sockets::Lanes;

class ShmLink final : public sockets::StreamLink {
 public:
  ShmLink(Lanes& lanes, std::vector<Descriptor> sockets, std::shared_ptr<PeerProcess> target,
          const LinkSetup& setup)
      : StreamLink(lanes, std::move(sockets), setup, target), target_(std::move(target)) {}

  std::string describe() const override {
    const bool reads = target_->is_readable();
    const bool writes = target_->target_can_fetch();
    if (reads && writes) return text(StreamLink::describe(), ", direct copies");
    return text(StreamLink::describe(), ", ", reads ? "" : "reads of memory that is not shared",
                reads || writes ? "" : " and ", writes ? "" : "writes",
                " go through local sockets, since ptrace is denied");
  }

  std::any import_keys(std::string_view keys, uint64_t size) override {
    return GrantView(decode<ShmKeys>(keys), size, target_->fence_socket());
  }

  std::shared_ptr<Allocation> map(const std::any& keys) override {
    return std::any_cast<const GrantView&>(keys).map_privately();
  }

  std::shared_ptr<Allocation> shared_mapping(const std::any& keys) override {
    return std::any_cast<const GrantView&>(keys).whole_mapping();
  }

  /// The fence comes at once, since writes that the target's GPU fetches end with the connection.
  void close() override {
    target_->fence();
    StreamLink::close();
  }

 private:
  std::shared_ptr<PeerProcess> target_;
};

class ShmTargetEndpoint final : public sockets::StreamTargetEndpoint {
 public:
  ShmTargetEndpoint(Lanes& lanes, const TargetEndpointSetup& setup, std::vector<Descriptor> sockets,
                    const std::shared_ptr<PeerProcess>& initiator, uint64_t label)
      : StreamTargetEndpoint(lanes, setup, initiator), initiator_(initiator), label_(label) {
    for (Descriptor& socket : sockets) serve(std::move(socket));
  }

  std::string answer() const override {
    const uint64_t fetches = initiator_->is_readable() ? 1 : 0;
    return encode(ShmAnswer{label_, fetches, PeerProcess::sample_address()});
  }

  void announce(ExportedKeys& exported) override {
    send_files(initiator_->fence_socket(), ++last_label_, exported);
  }

  std::function<bool()> initiator_fence() const override {
    return [initiator = initiator_] { return initiator->is_fenced(); };
  }

 private:
  std::shared_ptr<PeerProcess> initiator_;
  uint64_t label_;
  uint64_t last_label_ = 0;
};

class ShmBackend final : public Backend {
 public:
  explicit ShmBackend(const AgentOptions& options)
      : lanes_("towline-shm", options, Lanes::SendMode::kCopied) {}

  std::shared_ptr<Link> connect(const LinkSetup& setup) override {
    auto guard = std::make_unique<GuardPage>();
    const ShmOffer offer{random_value<SocketName>(), lanes_.streams(), guard->address()};
    const Descriptor listener = listen_at(offer.name);
    const auto answer = decode<ShmAnswer>(setup.exchange(encode(offer)));
    while (const Descriptor caller = accept_from(listener)) {
      std::optional<DescriptorMessage> message = receive_descriptors(caller);
      if (!message || message->label != answer.label) continue;
      std::vector<Descriptor>& sockets = message->descriptors;
      if (sockets.size() != offer.streams + 1)
        throw_errno(EMFILE, "cannot take the peer's sockets");
      auto target = std::make_shared<PeerProcess>(
          process_behind(caller), std::move(sockets.front()), answer.sample, std::move(guard));
      sockets.erase(sockets.begin());
      if (answer.fetches == 0) target->stop_fetches();
      return std::make_shared<ShmLink>(lanes_, std::move(sockets), std::move(target), setup);
    }
    throw ConnectionError("the peer's local socket did not arrive");
  }

  std::unique_ptr<TargetEndpoint> accept(const TargetEndpointSetup& setup) override {
    const auto offer = decode<ShmOffer>(setup.offer);
    if (offer.streams > AgentOptions::kMaxStreams + 1) throw FormatError("too many streams");
    const Descriptor handover = connect_to(offer.name);
    std::vector<Descriptor> ours;
    std::vector<Descriptor> theirs;
    std::vector<int> numbers;
    for (size_t i = 0; i <= offer.streams; ++i) {
      auto [near, far] = socket_pair(i == 0 ? SOCK_SEQPACKET : SOCK_STREAM);
      ours.push_back(std::move(near));
      numbers.push_back(theirs.emplace_back(std::move(far)).get());
    }
    const auto label = random_value<uint64_t>();
    if (!send_descriptors(handover, label, numbers)) throw_errno(errno, "cannot pass sockets");
    const auto initiator = std::make_shared<PeerProcess>(process_behind(handover),
                                                         std::move(ours.front()), offer.sample);
    ours.erase(ours.begin());
    return std::make_unique<ShmTargetEndpoint>(lanes_, setup, std::move(ours), initiator, label);
  }

  ExportedKeys export_memory(const GrantedMemory& granted) override {
    return export_grant(granted);
  }

  bool stays_on_one_host() const override { return true; }

  void stop() override { lanes_.stop(); }

 private:
  Lanes lanes_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const AgentOptions& options, Counters& /*counters*/) {
  return std::make_unique<ShmBackend>(options);
}

}  // namespace towline::shm
