#pragma once

#include <string>
#include <string_view>

#include <towline/transport/options.hpp>

namespace towline {

/// The readers' token that belongs to the token of `options`. It cannot be turned back into that
/// token. Only agents that call `Agent::serve_readers`, as a pool's nodes do, accept it.
std::string reader_token(const AgentOptions& options);

/// Whether `token` has the form that `reader_token` gives.
bool is_reader_token(std::string_view token);

}  // namespace towline
