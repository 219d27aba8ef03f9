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

/// For a reply that is a stream of lines, and may never end.
struct HttpStreamLimit {
  /// Once the first line has come, the wait for more lasts until then.
  Clock::time_point until;
  /// Says whether the body so far is all that is wanted.
  std::function<bool(std::string_view body)> is_enough;
};

struct HttpRequest {
  std::string_view path;
  /// Whole lines, each with its CRLF.
  std::string headers;
  std::string_view json;
  /// For all of the reply, or for a stream's first line.
  Duration limit;
  const HttpStreamLimit* stream = nullptr;
};

class HttpConnection;

/// Posts JSON to one server, on connections that it keeps for the next request. Any thread of the
/// process that made it may use it. Its waits heed the thread's InterruptScope.
class HttpClient {
 public:
  /// With no `tls` it speaks plain HTTP. It does not connect yet.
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
  /// The one that was used last is at the back.
  std::vector<std::unique_ptr<HttpConnection>> idle_;
};

}  // namespace towline::pooling
