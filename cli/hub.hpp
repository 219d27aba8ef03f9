#pragma once

#include <towline/storage/layout/checkpoint.hpp>

#include "commands.hpp"

namespace towline::cli {

/// Opens the checkpoint at `path`. A path of the form OWNER/NAME or OWNER/NAME/PATH is a hub id,
/// unless OWNER exists locally. For a hub id, `hf download` first fetches the files that are
/// needed. `push` and `serve` call this on the main thread.
Checkpoint open_checkpoint(const std::string& path, const Arguments& arguments);

}  // namespace towline::cli
