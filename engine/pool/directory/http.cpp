#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>

#include <towline/common/error.hpp>
#include <towline/engine/pool/directory/http.hpp>
#include <towline/transport/client_socket.hpp>

namespace towline::pooling {

void post_json(const Address& server, std::string_view path, std::string json, Duration limit,
               const std::function<bool(std::string_view body)>& on_body) {
  namespace http = boost::beast::http;
  json.insert(0, text("POST ", path, " HTTP/1.1\r\nHost: ", server.str(),
                      "\r\nContent-Type: application/json\r\nContent-Length: ", json.size(),
                      "\r\nConnection: close\r\n\r\n"));
  ClientSocket socket(server, limit);
  socket.send(std::as_bytes(std::span(json)));

  std::vector<char> received(64 * kKiB);
  http::response_parser<http::string_body> parser;
  parser.eager(true);
  parser.body_limit(kGiB);
  for (std::string unparsed; !parser.is_done();) {
    unparsed.append(received.data(),
                    socket.receive_some(std::as_writable_bytes(std::span(received))));
    boost::system::error_code error;
    while (!error && !unparsed.empty() && !parser.is_done()) {
      unparsed.erase(0, parser.put(boost::asio::buffer(unparsed), error));
    }
    if (error && error != http::error::need_more) throw ConnectionError("it does not speak HTTP");
    if (!on_body(parser.get().body())) return;
  }
}

}  // namespace towline::pooling
