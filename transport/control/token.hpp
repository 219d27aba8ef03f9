#pragma once

#include <string>
#include <string_view>

namespace towline {

/// `given` without the white space around it; or, when it is empty, the contents of
/// `$XDG_CONFIG_HOME/towline/token`, which is made on first use.
std::string resolve_token(std::string_view given);

}  // namespace towline
