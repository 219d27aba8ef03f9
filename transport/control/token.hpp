#pragma once

#include <filesystem>

#include <towline/transport/options.hpp>

namespace towline {

/// Where the token is if the options do not give it: `token_file`, or else
/// `$XDG_CONFIG_HOME/towline/token`.
std::filesystem::path token_path(const AgentOptions& options);

/// The token, without the white space around it. The per-user file is made on first use.
std::string resolve_token(const AgentOptions& options);

/// The readers' token that belongs to `token`. A readers' token gives itself.
std::string derive_reader_token(std::string_view token);

}  // namespace towline
