#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#include <fstream>

#include <towline/transport/backends/factories.hpp>

namespace towline::shm {
namespace {

/// The child reads its parent, because Yama treats that like a read between unrelated processes.
bool may_read_another_process() {
  char sample = 0;
  const iovec part{&sample, 1};
  const pid_t parent = ::getpid();
  const pid_t child = ::fork();
  if (child < 0) throw_errno(errno, "cannot fork");
  if (child == 0) ::_exit(::process_vm_readv(parent, &part, 1, &part, 1, 0) == 1 ? 0 : 1);
  int status = 0;
  while (::waitpid(child, &status, 0) < 0) {
    if (errno != EINTR) throw_errno(errno, "cannot wait for a child");
  }
  return status == 0;
}

}  // namespace

Findings check_host(const AgentOptions& /*options*/) {
  if (may_read_another_process()) {
    return {{Finding::Verdict::kFine, "ptrace", "allowed, so shm copies each byte once"}};
  }
  int scope = 0;
  std::ifstream("/proc/sys/kernel/yama/ptrace_scope") >> scope;
  return {{Finding::Verdict::kNote, "ptrace",
           "denied, so on shm only reads of pools and shared arenas bypass a socket",
           scope > 0
               ? "sysctl kernel.yama.ptrace_scope=0, if a user's processes may read each other"
               : "allow process_vm_readv (in Docker, --cap-add SYS_PTRACE)"}};
}

}  // namespace towline::shm
