#pragma once

#include <towline/storage/layout/checkpoint.hpp>

#include "commands.hpp"

namespace towline::cli {

/// Opens the checkpoint at `path`. If nothing here has that path's first folder, and it has the
/// form OWNER/NAME or OWNER/NAME/PATH, it is a hub id, and `hf download` fetches what is needed.
Checkpoint open_checkpoint(const std::string& path, const Arguments& arguments);

}  // namespace towline::cli
