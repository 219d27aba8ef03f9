#include "support/machine.hpp"

#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <net/if.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <array>
#include <filesystem>
#include <fstream>

#include <towline/common/descriptor.hpp>
#include <towline/common/error.hpp>
#include <towline/common/system.hpp>

namespace towline::test {
namespace {

void deny(uint32_t system_call) {
  auto rules = std::to_array<sock_filter>({
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, system_call, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  });
  const sock_fprog program{rules.size(), rules.data()};
  if (::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 ||
      ::prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) != 0) {
    throw_errno(errno, "cannot install a seccomp filter");
  }
}

}  // namespace

bool in_guest() { return !environment("TOWLINE_TEST_IN_GUEST").empty(); }

int repeats(int full) {
  const bool slow = TOWLINE_SANITIZED || in_guest();
  return slow && environment("TOWLINE_TEST_EVERY_REPEAT").empty() ? full / 50 : full;
}

std::vector<int> open_descriptors() {
  std::vector<int> numbers;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    std::error_code gone;
    // A GPU's driver opens these as it pleases.
    if (std::filesystem::read_symlink(entry, gone).native().starts_with("/dev/nvidia")) continue;
    numbers.push_back(std::stoi(entry.path().filename()));
  }
  return numbers;
}

uint64_t process_status(const std::string& field) {
  std::ifstream status("/proc/self/status");
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(field + ':')) return std::stoull(line.substr(field.size() + 1));
  }
  throw NotFoundError("/proc/self/status has no ", field);
}

// This starts no program, since in the guest that can take longer than the transfer to be cut.
void plug_rail(int rail, bool plugged) {
  const auto in_router = [&] {
    const Descriptor router(::open("/run/netns/fabric", O_RDONLY | O_CLOEXEC));
    if (!in_guest() || ::setns(router.get(), CLONE_NEWNET) != 0) return false;
    const Descriptor socket(::socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    ifreq port{};
    text("port", rail).copy(port.ifr_name, sizeof port.ifr_name - 1);
    if (::ioctl(socket.get(), SIOCGIFFLAGS, &port) != 0) return false;
    port.ifr_flags = plugged ? port.ifr_flags | IFF_UP : port.ifr_flags & ~IFF_UP;
    return ::ioctl(socket.get(), SIOCSIFFLAGS, &port) == 0;
  };
  if (!std::async(std::launch::async, in_router).get()) {
    throw ResourceError("cannot reach port ", rail, " of the guest's router");
  }
}

void run_in_guest(const std::string& command) {
  // NOLINTNEXTLINE(bugprone-command-processor)
  if (!in_guest() || std::system(command.c_str()) != 0) throw ResourceError("cannot run ", command);
}

void shape_rail(int rail, const std::string& settings) {
  run_in_guest(text("/sbin/tc -n fabric qdisc ", settings.empty() ? "del" : "add", " dev port",
                    rail, " root", settings.empty() ? "" : " netem ", settings));
}

void deny_ptrace() { deny(SYS_process_vm_readv); }

void deny_local_sockets() { deny(SYS_socketpair); }

}  // namespace towline::test
