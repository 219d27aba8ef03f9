#pragma once

#include <string>
#include <string_view>

#include <towline/transport/options.hpp>

namespace towline {

/// Returns the readers' token that belongs to the token of `options`. The full token cannot be
/// derived from it. Only agents that call `Agent::serve_readers`, as a pool's nodes do, accept it.
std::string reader_token(const AgentOptions& options);

/// Returns true if `token` has the form that `reader_token` gives.
bool is_reader_token(std::string_view token);

}  // namespace towline
