#pragma once

#include <cstdint>
#include <string>

// What the operating system says.

namespace towline {

/// What an `errno` value means.
std::string errno_text(int number);

/// Whether an `errno` value says that this process or host has run out of memory or descriptors.
bool is_shortage(int number);

/// An environment variable's value; empty when it is not set.
std::string environment(const std::string& name);

/// How many descriptors this process may have open.
uint64_t descriptor_limit();

}  // namespace towline
