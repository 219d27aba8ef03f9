#pragma once

#include <cstdint>
#include <string>

// These functions wrap small queries of the operating system. Every layer uses them, on any thread.

namespace towline {

/// Returns the meaning of an `errno` value, with advice if descriptors have run out.
std::string errno_text(int number);

/// True if an `errno` value says that this process or host has run out of memory or descriptors.
bool is_shortage(int number);

/// Returns an environment variable's value, or an empty string if it is not set.
std::string environment(const std::string& name);

/// Returns how many descriptors this process may have open.
uint64_t descriptor_limit();

/// Returns the bytes of memory that the machine, or this process's container, has.
uint64_t memory_limit();

/// Returns how many threads one stream of copying should use. That is every core up to four, and
/// then half of the cores up to sixteen, which fill the fastest bus or NIC.
int copying_cores();

}  // namespace towline
