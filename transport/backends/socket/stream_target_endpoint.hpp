#pragma once

#include <towline/common/debug.hpp>
#include <towline/transport/backends/socket/responder.hpp>

namespace towline::sockets {

/// The target's end of a `StreamLink`, with a `Responder` for each socket. The backends `tcp` and
/// `shm` derive from it. `Backend::accept` makes it on a worker. `Session` then owns it, and it
/// belongs to the control thread.
class StreamTargetEndpoint : public TargetEndpoint {
 public:
  StreamTargetEndpoint(Lanes& lanes, TargetEndpointSetup setup,
                       std::shared_ptr<DirectCopier> copier = nullptr)
      : lanes_(lanes), setup_(std::move(setup)), copier_(std::move(copier)) {}
  StreamTargetEndpoint(const StreamTargetEndpoint&) = delete;
  StreamTargetEndpoint& operator=(const StreamTargetEndpoint&) = delete;

  ~StreamTargetEndpoint() override {
    if (copier_) copier_->fence();
    for (const auto& stream : streams_) stream->close();
    TOWLINE_DEBUG("peer ", setup_.peer, ": fenced its ", streams_.size(), " streams");
  }

 protected:
  void serve(Descriptor socket) {
    if (streams_.size() > AgentOptions::kMaxStreams) {
      setup_.on_failure(
          {Code::kResource, text("this side opened over ", AgentOptions::kMaxStreams, " streams")});
      return;
    }
    TOWLINE_DEBUG("peer ", setup_.peer, ": accepted stream ", streams_.size());
    Lane& lane = lanes_.at(lane_offset_, streams_.size());
    streams_.push_back(std::make_shared<Responder>(lane, std::move(socket), setup_, copier_));
    streams_.back()->start();
  }

 private:
  Lanes& lanes_;
  const size_t lane_offset_ = lanes_.next_offset();
  TargetEndpointSetup setup_;
  std::shared_ptr<DirectCopier> copier_;
  std::vector<std::shared_ptr<Responder>> streams_;
};

}  // namespace towline::sockets
