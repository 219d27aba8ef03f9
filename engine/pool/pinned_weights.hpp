#pragma once

#include <towline/engine/pool/client.hpp>
#include <towline/engine/pool/weights.hpp>

namespace towline::pooling {

/// A `version` of 0 is the newest.
std::shared_ptr<const Weights> pin_weights(std::shared_ptr<Client> client, const std::string& name,
                                           uint64_t version);

}  // namespace towline::pooling
