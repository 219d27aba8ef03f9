#pragma once

#include <towline/engine/pool/client/client.hpp>
#include <towline/engine/pool/weights.hpp>

namespace towline::pooling {

std::shared_ptr<const Weights> make_weights(std::shared_ptr<PoolClient> client,
                                            Directory::PinnedRecord pinned);

}  // namespace towline::pooling
