#include <towline/transport/backend.hpp>
#include <towline/transport/event.hpp>

namespace towline {

std::string LinkSetup::exchange(std::string_view first_offer) const {
  const Event answered;
  const auto answer = std::make_shared<std::string>();
  offer(0, first_offer, [answered, answer](Status status, std::string reply) {
    *answer = std::move(reply);
    answered.set(std::move(status));
  });
  answered.wait();
  return std::move(*answer);
}

}  // namespace towline
