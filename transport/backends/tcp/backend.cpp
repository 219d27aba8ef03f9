#include <towline/transport/backends/factories.hpp>
#include <towline/transport/backends/socket/stream_link.hpp>
#include <towline/transport/backends/socket/stream_target_endpoint.hpp>

namespace towline::tcp {
namespace {

class TcpTargetEndpoint final : public sockets::StreamTargetEndpoint {
 public:
  using StreamTargetEndpoint::StreamTargetEndpoint;

  std::string answer() const override { return {}; }
  void adopt(Descriptor& stream) override { serve(std::move(stream)); }
};

class TcpBackend final : public Backend {
 public:
  explicit TcpBackend(const AgentOptions& options)
      : lanes_("towline-tcp", options, sockets::Lanes::SendMode::kSpliced) {}

  std::shared_ptr<Link> connect(const LinkSetup& setup) override {
    setup.exchange({});
    std::vector<Descriptor> sockets(lanes_.streams());
    for (Descriptor& socket : sockets) socket = setup.open_stream();
    return std::make_shared<sockets::StreamLink>(lanes_, std::move(sockets), setup);
  }

  std::unique_ptr<TargetEndpoint> accept(const TargetEndpointSetup& setup) override {
    return std::make_unique<TcpTargetEndpoint>(lanes_, setup);
  }

  ExportedKeys export_memory(const GrantedMemory& /*granted*/) override { return {}; }

  void stop() override { lanes_.stop(); }

 private:
  sockets::Lanes lanes_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const AgentOptions& options, Counters& /*counters*/) {
  return std::make_unique<TcpBackend>(options);
}

}  // namespace towline::tcp
