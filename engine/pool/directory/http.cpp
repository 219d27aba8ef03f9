#include <boost/asio/connect.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/write.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>
#include <fcntl.h>

#include <towline/common/error.hpp>
#include <towline/common/wait.hpp>
#include <towline/engine/pool/directory/http.hpp>

namespace towline::pooling {

namespace asio = boost::asio;
namespace http = boost::beast::http;

void post_json(const Address& server, std::string_view path, std::string json, Duration limit,
               const std::function<bool(std::string_view body)>& on_body) {
  using boost::system::error_code;
  using Tcp = asio::ip::tcp;
  const auto deadline = Clock::now() + limit;
  json.insert(0, text("POST ", path, " HTTP/1.1\r\nHost: ", server.str(),
                      "\r\nContent-Type: application/json\r\nContent-Length: ", json.size(),
                      "\r\nConnection: close\r\n\r\n"));
  std::vector<char> received(64 * kKiB);
  size_t count = 0;
  std::optional<error_code> result;
  asio::io_context context(1);
  Tcp::socket socket(context);
  const auto await = [&] {
    for (context.restart(); !result; pause_interruptibly({})) {
      if (Clock::now() >= deadline) throw TimeoutError("no answer within ", format_duration(limit));
      context.run_until(std::min(deadline, Clock::now() + std::chrono::milliseconds(100)));
    }
    if (const error_code error = *std::exchange(result, std::nullopt))
      throw ConnectionError(error.message());
  };
  const auto moved = [&](error_code error, size_t bytes) {
    result = error;
    count = bytes;
  };

  error_code error;
  const auto endpoints =
      Tcp::resolver(context).resolve(server.host, std::to_string(server.port), error);
  if (error) throw ConnectionError("the host is unknown: ", error.message());
  asio::async_connect(socket, endpoints,
                      [&](error_code outcome, const Tcp::endpoint&) { result = outcome; });
  await();
  ::fcntl(socket.native_handle(), F_SETFD, FD_CLOEXEC);
  asio::async_write(socket, asio::buffer(json), moved);
  await();

  http::response_parser<http::string_body> parser;
  parser.eager(true);
  parser.body_limit(kGiB);
  for (std::string unparsed; !parser.is_done();) {
    socket.async_read_some(asio::buffer(received), moved);
    await();
    unparsed.append(received.data(), count);
    for (error = {}; !error && !unparsed.empty() && !parser.is_done();) {
      unparsed.erase(0, parser.put(asio::buffer(unparsed), error));
    }
    if (error && error != http::error::need_more) throw ConnectionError("it does not speak HTTP");
    if (!on_body(parser.get().body())) return;
  }
}

}  // namespace towline::pooling
