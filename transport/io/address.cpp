#include <algorithm>
#include <cctype>

#include <towline/common/error.hpp>
#include <towline/common/parse.hpp>
#include <towline/transport/io/address.hpp>

namespace towline {

Address Address::parse(std::string_view spelled, std::optional<uint16_t> default_port) {
  const auto refusal = [&](std::string_view cause) {
    return InvalidArgumentError(quote(spelled), " is not a HOST:PORT address: ", cause);
  };
  std::string_view host = trim(spelled);
  if (host.ends_with('/')) host.remove_suffix(1);
  if (host.empty()) throw refusal("it is empty");
  if (host.find("://") != std::string_view::npos) throw refusal("it takes no scheme");

  std::optional<uint16_t> port = default_port;
  const size_t colon = host.rfind(':');
  // Several colons outside brackets are an IPv6 address without a port.
  if (colon != std::string_view::npos && (host.find(':') == colon || host[colon - 1] == ']')) {
    port = to_number<uint16_t>(host.substr(colon + 1));
    if (!port) throw refusal("a port is 0 to 65535");
    host = host.substr(0, colon);
  }
  if (!port) throw refusal("it has no port");
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  const auto allowed = [](char c) {
    return std::isalnum(static_cast<unsigned char>(c)) != 0 ||
           std::string_view(".-_:%").find(c) != std::string_view::npos;
  };
  if (!std::ranges::all_of(host, allowed)) throw refusal("no host is spelled so");
  return {std::string(host.empty() ? "127.0.0.1" : host), *port};
}

bool Address::is_loopback() const {
  return host.starts_with("127.") || host == "::1" || host == "localhost";
}

std::string Address::str() const {
  return host.find(':') == std::string::npos ? text(host, ':', port) : text('[', host, "]:", port);
}

}  // namespace towline
