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

struct Interfaces {
  static Interfaces& get() {
    static auto* const kInterfaces = new Interfaces;
    return *kInterfaces;
  }

  std::mutex mutex;
  std::vector<Interface> modelled;
  /// The copies that have been linked to each list. The C library frees its own part as one block.
  std::map<ifaddrs*, std::vector<Interface>> lent;
};

sockaddr_in socket_address(uint32_t address) { return {AF_INET, 0, {htonl(address)}, {}}; }

}  // namespace

void add_interface(const std::string& name, uint32_t address, int prefix_length) {
  const std::scoped_lock lock(Interfaces::get().mutex);
  Interfaces::get().modelled.push_back(
      {name, socket_address(address), socket_address(~0U << (32 - prefix_length))});
}

void forget_interfaces() {
  const std::scoped_lock lock(Interfaces::get().mutex);
  Interfaces::get().modelled.clear();
}

#pragma GCC visibility push(default)
extern "C" {

int getifaddrs(ifaddrs** list) noexcept {
  const int result = reinterpret_cast<int (*)(ifaddrs**)>(::dlsym(RTLD_NEXT, "getifaddrs"))(list);
  if (result != 0 || *list == nullptr) return result;
  ifaddrs* last = *list;
  while (last->ifa_next != nullptr) last = last->ifa_next;
  Interfaces& all = Interfaces::get();
  const std::scoped_lock lock(all.mutex);
  for (Interface& added : all.lent[*list] = all.modelled) {
    last = last->ifa_next = &added.entry;
    last->ifa_name = added.name.data();
    last->ifa_flags = IFF_UP | IFF_RUNNING;
    last->ifa_addr = reinterpret_cast<sockaddr*>(&added.address);
    last->ifa_netmask = reinterpret_cast<sockaddr*>(&added.mask);
  }
  return 0;
}

void freeifaddrs(ifaddrs* list) noexcept {
  const std::scoped_lock lock(Interfaces::get().mutex);
  Interfaces::get().lent.erase(list);
  reinterpret_cast<void (*)(ifaddrs*)>(::dlsym(RTLD_NEXT, "freeifaddrs"))(list);
}
}
#pragma GCC visibility pop

}  // namespace towline::test::fabric
