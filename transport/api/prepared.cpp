#include <towline/transport/initiator/connection.hpp>
#include <towline/transport/prepared.hpp>

namespace towline {

Prepared::Prepared(std::shared_ptr<const void> agent, std::shared_ptr<Connection> connection,
                   std::shared_ptr<TransferSpec> order)
    : agent_(std::move(agent)), connection_(std::move(connection)), order_(std::move(order)) {
  connection_->start(std::shared_ptr(order_), {}, agent_, Operation::Goal::kPlanOnly).finish();
}

Transfer Prepared::run(RunOptions options) const {
  if (order_->direction() == Direction::kRead) order_->memory().note_write();
  return connection_->start(std::shared_ptr(order_), std::move(options), agent_);
}

}  // namespace towline
