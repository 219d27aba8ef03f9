#pragma once

#include <towline/engine/pool/client/draft.hpp>

// The ways to fill a draft. See the forms of `Pool::publish`.

namespace towline::pooling {

VersionInfo publish_in_parts(Client& client, const std::string& name, const Layout& layout,
                             const std::function<void(const Pool::Write&)>& write_all,
                             const PublishOptions& options);

VersionInfo publish_checkpoint(Client& client, const std::string& name,
                               const Checkpoint& checkpoint, PublishOptions options);

VersionInfo publish_shards(Client& client, const std::string& name, const TensorSet& shards,
                           const Positions& positions, const Group& group,
                           const PublishOptions& options);

}  // namespace towline::pooling
