#pragma once

#include <cstdint>
#include <future>
#include <string>
#include <vector>

// What a test can learn about, and do to, the process and the machine that it runs on.

namespace towline::test {

bool in_guest();

/// `full` where that is quick or was asked for; a fiftieth under emulation or a sanitizer.
int repeats(int full);

std::vector<int> open_descriptors();
/// A line of /proc/self/status: "Threads", or "RssAnon" in KiB.
uint64_t process_status(const std::string& field);

/// In the guest: takes a rail's cable out, or puts it back.
void plug_rail(int rail, bool plugged);
/// In the guest: has the router apply netem's `settings` to a rail, or nothing if they are empty.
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
