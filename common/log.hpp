#pragma once

#include <string_view>

namespace towline {

/// Reports on standard error, in one line, a problem that no caller is there to catch.
void warn(std::string_view message);

}  // namespace towline
