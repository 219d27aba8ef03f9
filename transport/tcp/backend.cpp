#include <towline/transport/streams/ends.hpp>
#include <towline/transport/tcp/backend.hpp>

namespace towline::tcp {
namespace {

class TcpInlet final : public streams::StreamInlet {
 public:
  using StreamInlet::StreamInlet;

  std::string answer() const override { return {}; }
  void adopt(Descriptor& stream) override { serve(std::move(stream)); }
};

class TcpBackend final : public Backend {
 public:
  explicit TcpBackend(const AgentOptions& options)
      : patience_(options.peer_timeout),
        lanes_("towline-tcp", options, streams::Lanes::Sends::kSpliced) {}

  std::shared_ptr<Link> connect(const LinkSetup& setup) override {
    setup.exchange({});
    std::vector<Descriptor> sockets(lanes_.streams());
    for (Descriptor& socket : sockets) socket = setup.open_stream();
    return std::make_shared<streams::StreamLink>(
        lanes_, std::move(sockets),
        streams::Requester::Setup{setup.backlog, nullptr, patience_, setup.on_failure});
  }

  std::unique_ptr<Inlet> accept(const InletSetup& setup) override {
    return std::make_unique<TcpInlet>(lanes_, setup);
  }

  Export export_memory(const Granted& /*granted*/) override { return {}; }

  void stop() override { lanes_.stop(); }

 private:
  Duration patience_;
  streams::Lanes lanes_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const AgentOptions& options, Counters& /*counters*/) {
  return std::make_unique<TcpBackend>(options);
}

}  // namespace towline::tcp
