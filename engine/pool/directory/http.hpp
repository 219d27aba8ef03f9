#pragma once

#include <functional>

#include <towline/common/units.hpp>
#include <towline/transport/address.hpp>

namespace towline::pooling {

/// Posts JSON on a connection of its own, and gives `on_body` all of the reply that has come each
/// time that there is more, until that returns false or the reply ends. It heeds the thread's
/// InterruptScope. Throws ConnectionError, or TimeoutError once `limit` has passed.
void post_json(const Address& server, std::string_view path, std::string json, Duration limit,
               const std::function<bool(std::string_view body)>& on_body);

}  // namespace towline::pooling
