#pragma once

#include <cstdint>
#include <future>
#include <string>
#include <vector>

// These functions let a test inspect and change its process, and the machine that it runs on.

namespace towline::test {

bool in_guest();

/// Returns `full` where that is quick or was asked for, and a fiftieth of it under emulation or a
/// sanitizer.
int repeats(int full);

std::vector<int> open_descriptors();
/// Returns a number from /proc/self/status, such as "Threads", or "RssAnon" in KiB.
uint64_t process_status(const std::string& field);

/// Runs a shell command, and throws if it fails or this is not the guest.
void run_in_guest(const std::string& command);
/// Takes a rail's cable out, or puts it back. It works only in the guest.
void plug_rail(int rail, bool plugged);
/// Has the guest's router apply netem's `settings` to a rail. Empty settings remove the shaping.
void shape_rail(int rail, const std::string& settings);

/// Makes `process_vm_readv` fail as a container's default policy does: for this thread, and the
/// threads and processes that it starts.
void deny_ptrace();

template <class Body>
auto without_ptrace(Body body) {
  return std::async(std::launch::async, [&] { return deny_ptrace(), body(); }).get();
}

/// Makes new local sockets fail, so that an agent cannot take `shm` though its peer is on this
/// host.
void deny_local_sockets();

template <class Body>
auto without_shm(Body body) {
  return std::async(std::launch::async, [&] { return deny_local_sockets(), body(); }).get();
}

}  // namespace towline::test
