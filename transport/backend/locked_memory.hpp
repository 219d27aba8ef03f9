#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace towline {

/// How many bytes this process may pin. Empty when nothing limits it.
std::optional<uint64_t> locked_memory_limit();

/// The limit and the way out, for a message.
std::string describe_locked_memory_limit(uint64_t limit);

}  // namespace towline
