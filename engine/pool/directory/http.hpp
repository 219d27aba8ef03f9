#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include <towline/common/units.hpp>
#include <towline/engine/pool/directory/tls.hpp>
#include <towline/transport/io/address.hpp>

namespace towline::pooling {

/// Says when to stop reading a reply that is a stream of lines, which may never end.
struct HttpStreamLimit {
  /// Once the first line has come, the wait for more lasts until this time.
  Clock::time_point until;
  /// Returns true if the body so far is all that the caller wants.
  std::function<bool(std::string_view body)> is_enough;
};

struct HttpRequest {
  std::string_view path;
  /// Any further header lines, each ending in CRLF.
  std::string headers;
  std::string_view json;
  /// The time limit for the whole reply, or for the first line of a stream.
  Duration limit;
  const HttpStreamLimit* stream = nullptr;
};

class HttpConnection;

/// Posts JSON to one server, and keeps connections open for later requests. Each `EtcdMember` owns
/// one. Any thread of the process that made it may use it. A call blocks, and heeds the thread's
/// InterruptScope.
class HttpClient {
 public:
  /// The client speaks plain HTTP if `tls` is absent. The constructor does not connect.
  HttpClient(Address server, std::optional<TlsFiles> tls);
  ~HttpClient();

  const Address& server() const { return server_; }

  /// Returns the reply's body, whatever its status. If a kept connection turns out to be broken,
  /// the request is sent again on a new one, so it must be safe to repeat.
  /// Throws ConnectionError, TimeoutError once the limit has passed, or as `check_tls_files` does.
  std::string post(const HttpRequest& request);

 private:
  std::unique_ptr<HttpConnection> take_idle();
  std::string post_on(std::unique_ptr<HttpConnection> connection, const HttpRequest& request);

  const Address server_;
  const std::optional<TlsFiles> tls_;
  std::mutex mutex_;
  /// The idle connections, with the most recently used at the back.
  std::vector<std::unique_ptr<HttpConnection>> idle_;
};

}  // namespace towline::pooling
