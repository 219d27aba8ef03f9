#include <towline/transport/initiator/connection.hpp>
#include <towline/transport/prepared.hpp>

namespace towline {

Prepared::Prepared(std::shared_ptr<const void> agent, std::shared_ptr<Connection> connection,
                   std::shared_ptr<TransferSpec> spec)
    : agent_(std::move(agent)), connection_(std::move(connection)), spec_(std::move(spec)) {
  connection_->start(std::shared_ptr(spec_), {}, agent_, Operation::OperationGoal::kPlanOnly)
      .finish();
}

Transfer Prepared::run(RunOptions options) const {
  if (spec_->direction() == Direction::kRead) spec_->memory().note_write();
  return connection_->start(std::shared_ptr(spec_), std::move(options), agent_);
}

}  // namespace towline
