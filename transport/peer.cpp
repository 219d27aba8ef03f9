#include <towline/common/codec.hpp>
#include <towline/transport/control/connection.hpp>
#include <towline/transport/peer.hpp>

namespace towline {
namespace {

Transfer start(const std::shared_ptr<const void>& agent, Connection& connection,
               Direction direction, std::string&& grant, TensorSet&& local,
               TransferOptions options) {
  PrepareOptions what{std::move(options.remote_rows), std::move(options.local_rows), options.dim,
                      options.urgent, options.checksum};
  return connection.start(
      make_recycled<Order>(direction, std::move(grant), std::move(local), std::move(what)),
      {std::move(options.notice), std::move(options.after), options.timeout}, agent);
}

std::string encode_call(std::string_view service, std::string_view request) {
  return Encoder().put_string(service).put_string(request).take();
}

}  // namespace

Peer::Peer(std::shared_ptr<const void> agent, const std::shared_ptr<Connection>& connection)
    : agent_(std::move(agent)),
      // A count of its own, so that the last Peer is known while transfers still hold the original.
      connection_(connection.get(), [connection](Connection*) { connection->close_when_idle(); }) {}

const std::string& Peer::address() const { return connection_->address(); }
std::string Peer::backend() const { return connection_->route().backend(); }
std::string Peer::route() const {
  return connection_->route().describe() + connection_->passages().describe();
}
bool Peer::connected() const { return connection_->is_open(); }

Transfer Peer::read(std::string grant, TensorSet into, TransferOptions options) const {
  return start(agent_, *connection_, Direction::kRead, std::move(grant), std::move(into),
               std::move(options));
}

Transfer Peer::write(std::string grant, TensorSet from, TransferOptions options) const {
  return start(agent_, *connection_, Direction::kWrite, std::move(grant), std::move(from),
               std::move(options));
}

Prepared Peer::prepare_read(std::string grant, TensorSet into, PrepareOptions options) const {
  return {agent_, connection_,
          std::make_shared<Order>(Direction::kRead, std::move(grant), std::move(into),
                                  std::move(options))};
}

Prepared Peer::prepare_write(std::string grant, TensorSet from, PrepareOptions options) const {
  return {agent_, connection_,
          std::make_shared<Order>(Direction::kWrite, std::move(grant), std::move(from),
                                  std::move(options))};
}

std::string Peer::call(std::string_view service, std::string_view request) const {
  return connection_->ask(MessageKind::kCall, encode_call(service, request));
}

void Peer::send(std::string_view service, std::string_view request) const {
  if (!connected()) return;
  connection_->request(MessageKind::kCall, encode_call(service, request), [](auto&&...) {});
}

void Peer::close() const { connection_->close({Code::kCancelled, "the connection was closed"}); }

}  // namespace towline
