#include <sys/resource.h>

#include <cerrno>
#include <cstdlib>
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

uint64_t descriptor_limit() {
  rlimit limit{};
  return ::getrlimit(RLIMIT_NOFILE, &limit) == 0 ? limit.rlim_cur : 1024;
}

}  // namespace towline
