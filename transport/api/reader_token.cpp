#include <iomanip>

#include <towline/common/text.hpp>
#include <towline/transport/control/handshake.hpp>
#include <towline/transport/control/token.hpp>
#include <towline/transport/reader_token.hpp>

namespace towline {
namespace {

constexpr std::string_view kReaderPrefix = "towline-reader-";

}  // namespace

std::string derive_reader_token(std::string_view token) {
  if (is_reader_token(token)) return std::string(token);
  std::string derived(kReaderPrefix);
  for (const int byte : sign(token, kReaderPrefix)) {
    derived += text(std::hex, std::setfill('0'), std::setw(2), byte);
  }
  return derived;
}

std::string reader_token(const AgentOptions& options) {
  return derive_reader_token(resolve_token(complete_options(options)));
}

bool is_reader_token(std::string_view token) {
  return token.starts_with(kReaderPrefix) && token.size() == kReaderPrefix.size() + 2 * sizeof(Mac);
}

}  // namespace towline
