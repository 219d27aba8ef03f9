#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>

#include <towline/common/text.hpp>
#include <towline/common/units.hpp>
#include <towline/transport/backend/locked_memory.hpp>

namespace towline {

std::optional<uint64_t> locked_memory_limit() {
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
  std::array<__user_cap_data_struct, 2> capabilities{};
  if (::syscall(SYS_capget, &header, capabilities.data()) == 0 &&
      (capabilities[0].effective & (1U << CAP_IPC_LOCK)) != 0) {
    return std::nullopt;
  }
  rlimit limit{};
  if (::getrlimit(RLIMIT_MEMLOCK, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) {
    return std::nullopt;
  }
  return limit.rlim_cur;
}

std::string describe_locked_memory_limit(uint64_t limit) {
  return text("the locked-memory limit is ", format_bytes(limit), " (raise `ulimit -l`)");
}

}  // namespace towline
