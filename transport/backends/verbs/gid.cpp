#include <arpa/inet.h>

#include <algorithm>
#include <tuple>

#include <towline/common/error.hpp>
#include <towline/transport/backends/verbs/gid.hpp>

namespace towline::verbs {
namespace {

constexpr std::array<uint8_t, 12> kIpv4Prefix = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff};

bool is_link_local(const Gid& gid) {
  const auto& bytes = gid.address;
  return gid.is_ipv4() ? bytes[12] == 169 && bytes[13] == 254
                       : bytes[0] == 0xfe && (bytes[1] & 0xc0) == 0x80;
}

}  // namespace

bool Gid::is_ipv4() const {
  return std::equal(kIpv4Prefix.begin(), kIpv4Prefix.end(), address.begin());
}

std::string Gid::describe() const {
  constexpr std::array kTypes = {"InfiniBand", "RoCE v1", "RoCE v2", "of an unknown type"};
  std::array<char, INET6_ADDRSTRLEN> spelled{};
  const bool ipv4 = is_ipv4();
  ::inet_ntop(ipv4 ? AF_INET : AF_INET6, address.data() + (ipv4 ? kIpv4Prefix.size() : 0),
              spelled.data(), spelled.size());
  return text("GID ", index, " (",
              kTypes.at(std::min(static_cast<size_t>(type), kTypes.size() - 1)), ", ",
              spelled.data(), ')');
}

Gid choose_gid(std::span<const Gid> table, int wanted) {
  if (table.empty()) throw ResourceError("the port has no GID (give its interface an address)");
  if (wanted < 0) {
    return *std::ranges::min_element(table, {}, [](const Gid& gid) {
      if (gid.type == Gid::Type::kInfiniBand) return std::tuple(false, false, false, gid.index);
      return std::tuple(gid.type == Gid::Type::kRoceV1, is_link_local(gid), !gid.is_ipv4(),
                        gid.index);
    });
  }
  std::string listed;
  for (const Gid& gid : table) {
    if (gid.index == wanted) return gid;
    listed += text(listed.empty() ? "" : ", ", gid.describe());
  }
  throw ResourceError("the port has no GID ", wanted, "; it has ", listed);
}

}  // namespace towline::verbs
