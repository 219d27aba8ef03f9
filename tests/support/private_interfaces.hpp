#pragma once

#include <sched.h>
#include <sys/mount.h>

#include <cstdlib>
#include <future>

#include <towline/common/error.hpp>

namespace towline::test {

/// Runs `body` on a thread with a network of its own, in which the threads that it starts also run.
/// That network has loopback, "rail0" at 10.9.0.1 and "rail1" at 10.9.1.1, and reaches nothing
/// else. Returns the reason if this machine does not allow that, as it does only for root.
template <class Body>
Status on_private_interfaces(const Body& body) {
  const auto enter_and_run = [&]() -> Status {
    // UCX finds interfaces in sysfs, which shows the network of whoever mounted it.
    if (::unshare(CLONE_NEWNET | CLONE_NEWNS) != 0 ||
        ::mount("none", "/", nullptr, MS_REC | MS_PRIVATE, nullptr) != 0 ||
        ::mount("sysfs", "/sys", "sysfs", 0, nullptr) != 0) {
      return {Code::kAccess, "this user cannot make a network namespace"};
    }
    // An interface counts as running a moment after it has been set up.
    // NOLINTNEXTLINE(bugprone-command-processor)
    const int result = std::system(
        "set -e; ip link set lo up; ip link add name rail0 type veth peer name rail1; "
        "for n in 0 1; do ip address add 10.9.$n.1/24 dev rail$n; ip link set rail$n up; done; "
        "timeout 30 sh -c 'until [ $(cat /sys/class/net/rail?/operstate | grep -c up) = 2 ]; "
        "do sleep 0.05; done'");
    if (result != 0) return {Code::kNotFound, "`ip` cannot make interfaces here"};
    body();
    return {};
  };
  return std::async(std::launch::async, enter_and_run).get();
}

}  // namespace towline::test
