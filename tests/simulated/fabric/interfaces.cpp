// This file puts the modelled hosts' interfaces at the end of what `getifaddrs` returns.

#include <dlfcn.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>

#include "simulated/fabric/host_files.hpp"

namespace towline::test::fabric {
namespace {

struct Interface {
  std::string name;
  sockaddr_in address;
  sockaddr_in mask;
  ifaddrs entry = {};
};

/// The C library frees a list as one block, so entries that outlive every list can be linked to it.
std::atomic<ifaddrs*> modelled_interfaces = nullptr;

sockaddr_in socket_address(uint32_t address) { return {AF_INET, 0, {htonl(address)}, {}}; }

}  // namespace

void add_interface(const std::string& name, uint32_t address, int prefix_length) {
  static auto* const kKept = new std::deque<Interface>;
  Interface& added = kKept->emplace_back(
      Interface{name, socket_address(address), socket_address(~0U << (32 - prefix_length))});
  added.entry.ifa_next = modelled_interfaces;
  added.entry.ifa_name = added.name.data();
  added.entry.ifa_flags = IFF_UP | IFF_RUNNING;
  added.entry.ifa_addr = reinterpret_cast<sockaddr*>(&added.address);
  added.entry.ifa_netmask = reinterpret_cast<sockaddr*>(&added.mask);
  modelled_interfaces = &added.entry;
}

void forget_interfaces() { modelled_interfaces = nullptr; }

extern "C" [[gnu::visibility("default")]] int getifaddrs(ifaddrs** list) noexcept {
  const int result = reinterpret_cast<int (*)(ifaddrs**)>(::dlsym(RTLD_NEXT, "getifaddrs"))(list);
  if (result != 0 || *list == nullptr) return result;
  ifaddrs* last = *list;
  while (last->ifa_next != nullptr) last = last->ifa_next;
  last->ifa_next = modelled_interfaces;
  return 0;
}

}  // namespace towline::test::fabric
