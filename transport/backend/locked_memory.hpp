#pragma once

#include <cstdint>
#include <optional>
#include <string>

// The verbs and ucx backends use these functions to explain a failed registration. Any thread may
// call them.

namespace towline {

/// Returns the number of bytes that this process may pin, or nothing if there is no limit.
std::optional<uint64_t> locked_memory_limit();

/// Describes the limit and how to raise it, for an error message.
std::string describe_locked_memory_limit(uint64_t limit);

}  // namespace towline
