#pragma once

#include <towline/engine/pool/client/client.hpp>
#include <towline/engine/pool/weights.hpp>

namespace towline::pooling {

std::shared_ptr<const Weights> make_weights(std::shared_ptr<Client> client,
                                            Directory::Pinned pinned);

}  // namespace towline::pooling
