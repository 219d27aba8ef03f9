#pragma once

#include <towline/engine/pool/client/client.hpp>
#include <towline/engine/pool/pool.hpp>

namespace towline::pooling {

[[noreturn]] void throw_never_written(const std::string& tensor);

/// Implements the form of `Pool::publish` that takes `Parts`, on its caller's thread. The parts
/// reach the nodes in one of three ways:
///
/// - With `delta`, over a path that is slower than comparing, through a `PublishedCopy`.
/// - Otherwise straight to the draft, if their layout is known and there is no base.
/// - Otherwise through `UploadedParts`, from which the nodes compose the version.
VersionInfo publish_parts(PoolClient& client, const std::string& name, const Pool::Parts& parts,
                          const Group* group, const PublishOptions& options);

}  // namespace towline::pooling
