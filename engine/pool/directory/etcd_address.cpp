#include <algorithm>
#include <array>
#include <filesystem>
#include <map>
#include <ranges>

#include <towline/common/error.hpp>
#include <towline/common/parse.hpp>
#include <towline/engine/pool/directory/etcd_address.hpp>

namespace towline::pooling {
namespace {

/// A setting that was left out is the same as an empty one.
using EtcdSettings = std::map<std::string, std::string>;

/// Parses the settings after the "?". No error message quotes a value, which might be a password.
EtcdSettings parse_etcd_settings(std::string_view query) {
  constexpr std::array<std::string_view, 5> kNames{"cacert", "cert", "key", "user",
                                                   "password_file"};
  EtcdSettings settings;
  for (const auto part : std::views::split(query, '&')) {
    const std::string item(part.begin(), part.end());
    if (item.empty()) continue;
    const std::string name = item.substr(0, item.find('='));
    if (name == item) throw InvalidArgumentError("a setting in etcd's address is not NAME=VALUE");
    const std::string value = item.substr(name.size() + 1);
    if (name == "password" || (name == "user" && value.find(':') != std::string::npos)) {
      throw InvalidArgumentError(
          "etcd's address takes no password, since addresses are shown and logged (give "
          "`password_file`)");
    }
    if (std::ranges::count(kNames, name) == 0) {
      throw InvalidArgumentError("etcd's address has no setting ", quote(name),
                                 " (it has cacert, cert, key, user and password_file)");
    }
    if (!settings.emplace(name, value).second) {
      throw InvalidArgumentError("etcd's address gives `", name, "` twice");
    }
  }
  return settings;
}

void check_etcd_settings(EtcdSettings& settings, bool has_tls) {
  for (const char* name : {"cacert", "cert", "key"}) {
    if (has_tls || settings[name].empty()) continue;
    throw InvalidArgumentError("etcd's `", name, "` is for TLS (write ", EtcdAddress::kTlsScheme,
                               ")");
  }
  for (const auto& [name, needed] :
       {std::pair("key", "cert"), {"user", "password_file"}, {"password_file", "user"}}) {
    if (settings[name].empty() || !settings[needed].empty()) continue;
    throw InvalidArgumentError("etcd's address gives `", name, "` alone (give `", needed, "` too)");
  }
}

}  // namespace

bool EtcdAddress::has_scheme(std::string_view written) {
  return written.starts_with(kScheme) || written.starts_with(kTlsScheme);
}

EtcdAddress EtcdAddress::parse(std::string_view written) {
  constexpr uint16_t kPort = 2379;
  const bool has_tls = written.starts_with(kTlsScheme);
  const std::string_view rest = written.substr((has_tls ? kTlsScheme : kScheme).size());
  const std::string_view place = rest.substr(0, rest.rfind('?'));
  EtcdSettings settings = parse_etcd_settings(rest.substr(std::min(place.size() + 1, rest.size())));
  check_etcd_settings(settings, has_tls);

  EtcdAddress address;
  const std::string_view members = place.substr(0, place.find('/'));
  for (const std::string& member : split_list(members)) {
    address.members.push_back(Address::parse(member, kPort));
  }
  if (address.members.empty()) {
    throw InvalidArgumentError("etcd's address names no host (write etcd://HOST:PORT)");
  }
  std::string_view folder = place.substr(members.size());
  while (folder.ends_with('/')) folder.remove_suffix(1);
  // The colon keeps one pool's keys apart from those of a pool in a folder below.
  address.folder = text("/towline", folder, ":/");

  // The files are read again later, when the process may have changed its working directory.
  const auto path = [&](const char* name) {
    return settings[name].empty() ? "" : std::filesystem::absolute(settings[name]).string();
  };
  if (has_tls) address.tls = TlsFiles{path("cacert"), path("cert"), path("key")};
  address.login = {settings["user"], path("password_file")};
  return address;
}

}  // namespace towline::pooling
