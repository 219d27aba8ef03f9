#include <towline/transport/backends/socket/ends.hpp>

namespace towline::sockets {

StreamLink::StreamLink(Lanes& lanes, std::vector<Descriptor> sockets,
                       const Requester::Setup& setup) {
  const size_t turn = lanes.take_turn();
  for (size_t i = 0; i < sockets.size(); ++i) {
    std::shared_ptr<Requester> express = i == 0 ? nullptr : streams_.front();
    streams_.push_back(std::make_shared<Requester>(lanes.at(turn, i).loop, std::move(sockets[i]),
                                                   std::move(express), setup));
  }
}

std::string StreamLink::describe() const {
  return text(streams_.size() - 1, streams_.size() == 2 ? " stream" : " streams");
}

void StreamLink::wake(WakeScope demand) {
  demand == WakeScope::kTiny ? streams_.front()->wake_here() : streams_.front()->wake();
  if (demand != WakeScope::kAll) return;
  for (const auto& stream : std::span(streams_).subspan(1)) stream->wake();
}

void StreamLink::rest() {
  for (const auto& stream : streams_) stream->rest();
}

void StreamLink::abandon(const std::shared_ptr<Job>& job) {
  for (const auto& stream : streams_) stream->abandon(job);
}

void StreamLink::close() {
  for (const auto& stream : streams_) stream->close();
}

StreamTargetEndpoint::StreamTargetEndpoint(Lanes& lanes, TargetEndpointSetup setup,
                                           std::shared_ptr<DirectCopier> shortcut)
    : lanes_(lanes),
      turn_(lanes.take_turn()),
      setup_(std::move(setup)),
      shortcut_(std::move(shortcut)) {}

StreamTargetEndpoint::~StreamTargetEndpoint() {
  if (shortcut_) shortcut_->sever();
  for (const auto& stream : streams_) stream->close();
}

void StreamTargetEndpoint::serve(Descriptor socket) {
  if (streams_.size() > AgentOptions::kMaxStreams) {
    setup_.on_failure(
        {Code::kResource, text("this side opened over ", AgentOptions::kMaxStreams, " streams")});
    return;
  }
  Lane& lane = lanes_.at(turn_, streams_.size());
  streams_.push_back(std::make_shared<Responder>(lane, std::move(socket), setup_, shortcut_));
  streams_.back()->start();
}

}  // namespace towline::sockets
