#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>

#include <towline/common/error.hpp>
#include <towline/engine/pool/directory/http.hpp>
#include <towline/transport/io/client_socket.hpp>

namespace towline::pooling {

namespace http = boost::beast::http;

/// One connection to the server, with or without TLS. It carries one request at a time.
class HttpConnection {
 public:
  HttpConnection(const Address& server, const std::optional<TlsFiles>& tls, Duration limit)
      : socket_(server, limit) {
    if (tls) tls_.emplace(socket_, *tls, server.host);
  }

  void set_limit(Duration limit) { socket_.set_limit(limit); }

  /// A firewall may silently forget a connection that is idle for long, and a request on that would
  /// wait out its limit.
  bool is_reusable() const { return Clock::now() < reusable_until_; }

  std::string exchange(std::string_view message, const HttpStreamLimit* stream) {
    reusable_until_ = {};
    const auto bytes = std::as_bytes(std::span(message));
    tls_ ? tls_->send(bytes) : socket_.send(bytes);

    Parser parser;
    parser.eager(true);
    parser.body_limit(kGiB);
    std::string& body = parser.get().body();
    while (!parser.is_done() && (stream == nullptr || body.find('\n') == std::string::npos)) {
      receive_some(parser);
    }
    if (stream != nullptr) follow(parser, *stream);
    // A connection is not reused after a refusal. The server may have refused its certificate, and
    // a renewed certificate takes effect only on a new connection.
    if (parser.is_done() && parser.keep_alive() && unparsed_.empty() &&
        parser.get().result() == http::status::ok) {
      reusable_until_ = Clock::now() + std::chrono::seconds(15);
    }
    return std::move(body);
  }

 private:
  using Parser = http::response_parser<http::string_body>;

  void follow(Parser& parser, const HttpStreamLimit& stream) try {
    socket_.set_limit(stream.until - Clock::now());
    while (!parser.is_done() && !stream.is_enough(parser.get().body())) receive_some(parser);
  } catch (const TimeoutError&) {
    return;
  }

  void receive_some(Parser& parser) try {
    const auto room = std::as_writable_bytes(std::span(received_));
    unparsed_.append(received_.data(),
                     tls_ ? tls_->receive_some(room) : socket_.receive_some(room));
    boost::system::error_code error;
    while (!error && !unparsed_.empty() && !parser.is_done()) {
      unparsed_.erase(0, parser.put(boost::asio::buffer(unparsed_), error));
    }
    if (error && error != http::error::need_more) throw ConnectionError("it does not speak HTTP");
    if (parser.is_header_done() && parser.get().result() == http::status::ok) has_answered_ = true;
  } catch (const ConnectionError& error) {
    if (tls_ || has_answered_) throw;
    throw ConnectionError("it gave no answer to plain HTTP: ", error.what(),
                          " (if it wants TLS, write etcd+https://)");
  }

  ClientSocket socket_;
  std::optional<TlsStream> tls_;
  std::vector<char> received_ = std::vector<char>(64 * kKiB);
  std::string unparsed_;
  bool has_answered_ = false;
  Clock::time_point reusable_until_;
};

HttpClient::HttpClient(Address server, std::optional<TlsFiles> tls)
    : server_(std::move(server)), tls_(std::move(tls)) {}

HttpClient::~HttpClient() = default;

std::string HttpClient::post(const HttpRequest& request) {
  const auto start = Clock::now();
  Duration limit = request.limit;
  // A stream's connection cannot be reused, so a stream leaves the idle ones to short requests.
  if (auto kept = request.stream == nullptr ? take_idle() : nullptr) {
    kept->set_limit(limit);
    try {
      return post_on(std::move(kept), request);
    } catch (const ConnectionError&) {
      limit -= Clock::now() - start;  // The server may have restarted since the last request.
    }
  }
  return post_on(std::make_unique<HttpConnection>(server_, tls_, limit), request);
}

std::unique_ptr<HttpConnection> HttpClient::take_idle() {
  const std::scoped_lock lock(mutex_);
  std::erase_if(idle_, [](const auto& connection) { return !connection->is_reusable(); });
  if (idle_.empty()) return nullptr;
  std::unique_ptr<HttpConnection> connection = std::move(idle_.back());
  idle_.pop_back();
  return connection;
}

std::string HttpClient::post_on(std::unique_ptr<HttpConnection> connection,
                                const HttpRequest& request) {
  constexpr size_t kMostIdle = 4;
  std::string body = connection->exchange(
      text("POST ", request.path, " HTTP/1.1\r\nHost: ", server_.str(),
           "\r\nContent-Type: application/json\r\nContent-Length: ", request.json.size(), "\r\n",
           request.headers, "\r\n", request.json),
      request.stream);
  const std::scoped_lock lock(mutex_);
  if (connection->is_reusable() && idle_.size() < kMostIdle) idle_.push_back(std::move(connection));
  return body;
}

}  // namespace towline::pooling
