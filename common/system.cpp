#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <system_error>

#include <towline/common/system.hpp>

namespace towline {

std::string errno_text(int number) {
  return std::generic_category().message(number) + (number == EMFILE ? " (raise `ulimit -n`)" : "");
}

bool is_shortage(int number) {
  return number == ENOMEM || number == ENOBUFS || number == EMFILE || number == ENFILE;
}

std::string environment(const std::string& name) {
  const char* value = std::getenv(name.c_str());
  return value != nullptr ? value : "";
}

uint64_t memory_limit() {
  const uint64_t memory = ::sysconf(_SC_PHYS_PAGES) * ::sysconf(_SC_PAGESIZE);
  uint64_t limit = 0;
  return std::ifstream("/sys/fs/cgroup/memory.max") >> limit ? std::min(memory, limit) : memory;
}

int copying_cores() {
  cpu_set_t usable;
  // The call fails only on a machine with more cores than the set holds.
  const int cores =
      ::sched_getaffinity(0, sizeof usable, &usable) == 0 ? CPU_COUNT(&usable) : CPU_SETSIZE;
  return std::clamp(cores / 2, std::min(cores, 4), 16);
}

uint64_t descriptor_limit() {
  rlimit limit{};
  return ::getrlimit(RLIMIT_NOFILE, &limit) == 0 ? limit.rlim_cur : 1024;
}

}  // namespace towline
