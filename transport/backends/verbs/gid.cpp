#include <arpa/inet.h>

#include <algorithm>
#include <tuple>
#include <vector>

#include <towline/common/error.hpp>
#include <towline/transport/backends/verbs/gid.hpp>

namespace towline::verbs {
namespace {

constexpr std::array<uint8_t, 12> kIpv4Prefix = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff};

bool is_ipv4(const Gid& gid) {
  return std::equal(kIpv4Prefix.begin(), kIpv4Prefix.end(), gid.address.begin());
}

bool is_link_local(const Gid& gid) {
  const auto& bytes = gid.address;
  return is_ipv4(gid) ? bytes[12] == 169 && bytes[13] == 254
                      : bytes[0] == 0xfe && (bytes[1] & 0xc0) == 0x80;
}

}  // namespace

std::string Gid::describe() const {
  constexpr std::array kTypes = {"InfiniBand", "RoCE v1", "RoCE v2"};
  std::array<char, INET6_ADDRSTRLEN> spelled{};
  const bool ipv4 = is_ipv4(*this);
  ::inet_ntop(ipv4 ? AF_INET : AF_INET6, address.data() + (ipv4 ? kIpv4Prefix.size() : 0),
              spelled.data(), spelled.size());
  return text("GID ", index, " (", kTypes.at(static_cast<size_t>(type)), ", ", spelled.data(), ')');
}

Gid choose_gid(std::span<const Gid> table, int wanted) {
  if (table.empty()) throw ResourceError("the port has no GID (give its interface an address)");
  if (wanted < 0) {
    return *std::ranges::min_element(table, {}, [](const Gid& gid) {
      if (gid.type == Gid::Type::kInfiniBand) return std::tuple(false, false, false, gid.index);
      return std::tuple(gid.type == Gid::Type::kRoceV1, is_link_local(gid), !is_ipv4(gid),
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

size_t choose_target_port(std::span<const Gid> own, const Gid& initiator, size_t rail) {
  // A GID does not tell its mask, so a subnet is taken to be the usual /24 or /64.
  const size_t prefix = is_ipv4(initiator) ? 15 : 8;
  const auto fit = [&](const Gid& gid) {
    if ((gid.type == Gid::Type::kInfiniBand) != (initiator.type == Gid::Type::kInfiniBand))
      return 0;
    return std::equal(gid.address.begin(), gid.address.begin() + prefix, initiator.address.begin())
               ? 2
               : 1;
  };
  const int best = fit(std::ranges::max(own, {}, fit));
  std::vector<size_t> equals;
  for (size_t index = 0; index < own.size(); ++index) {
    if (fit(own[index]) == best) equals.push_back(index);
  }
  return equals[rail % equals.size()];
}

}  // namespace towline::verbs
