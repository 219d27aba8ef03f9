#pragma once

#include <filesystem>

#include <towline/transport/options.hpp>

// These functions find the secret that peers share. The Runtime's constructor, the Listener's,
// `reader_token` and `diagnose_host` call them on the user's thread.

namespace towline {

/// Returns the file that holds the token if the options do not give it: `token_file`, or else
/// `$XDG_CONFIG_HOME/towline/token`.
std::filesystem::path token_path(const AgentOptions& options);

/// Returns the token, without the white space around it. The per-user file is created on first use.
std::string resolve_token(const AgentOptions& options);

/// Returns the readers' token that belongs to `token`. A readers' token is returned unchanged.
std::string derive_reader_token(std::string_view token);

}  // namespace towline
