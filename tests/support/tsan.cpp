// This file tells ThreadSanitizer what it cannot see by itself. Only that sanitizer's builds link
// it.

#include <sys/socket.h>

#include <cstdlib>
#include <mutex>

// NOLINTBEGIN(readability-identifier-naming)
#pragma GCC visibility push(default)
extern "C" {

ssize_t __real_sendmsg(int socket, const msghdr* message, int flags);
ssize_t __real_recvmsg(int socket, msghdr* message, int flags);
ssize_t __real_send(int socket, const void* data, size_t size, int flags);
ssize_t __real_recv(int socket, void* data, size_t size, int flags);

// A receive comes after its send. The sanitizer misses that for a socket that came in a parcel, and
// for an answer that went by way of another process. It also notes a send's reads only once the
// call has returned, by when the receiver may have moved on. Only the first two calls never block.
static std::mutex sockets;

ssize_t __wrap_sendmsg(int socket, const msghdr* message, int flags) {
  const std::scoped_lock lock(sockets);
  return __real_sendmsg(socket, message, flags);
}

ssize_t __wrap_recvmsg(int socket, msghdr* message, int flags) {
  const std::scoped_lock lock(sockets);
  return __real_recvmsg(socket, message, flags);
}

ssize_t __wrap_send(int socket, const void* data, size_t size, int flags) {
  {
    const std::scoped_lock lock(sockets);
  }
  return __real_send(socket, data, size, flags);
}

ssize_t __wrap_recv(int socket, void* data, size_t size, int flags) {
  const ssize_t received = __real_recv(socket, data, size, flags);
  const std::scoped_lock lock(sockets);
  return received;
}

// A race on a tensor is found again for each of its words, which takes minutes.
const char* __tsan_default_options() { return "halt_on_error=1"; }

// UCX is not instrumented, so its copies are seen and the atomics that order them are not.
// The next line is for an unlock that it makes at exit, by a tail call. The last is for a detached
// thread's variables, which the C library frees later under a lock of its own. libfabric's sends
// cannot be wrapped as those above are, so its reads are noted too late.
const char* __tsan_default_suppressions() {
  return "called_from_lib:libucp.so.0\ncalled_from_lib:libuct.so.0\ncalled_from_lib:libucs.so.0\n"
         "mutex:_dl_*fini\nrace:_dl_deallocate_tls\nrace:libfabric.so\n";
}
}
#pragma GCC visibility pop
// NOLINTEND(readability-identifier-naming)

// UCX's hooks in the C library would run on threads that the sanitizer has already let go of.
[[maybe_unused]] static const int kNoHooks = ::setenv("UCX_MEM_EVENTS", "n", 1);
