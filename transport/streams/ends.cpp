#include <sched.h>

#include <algorithm>

#include <towline/transport/streams/ends.hpp>

namespace towline::streams {
namespace {

/// One stream is bound by the one core that copies for it; past four, memory is the bound.
int default_streams() {
  cpu_set_t usable;
  if (::sched_getaffinity(0, sizeof usable, &usable) != 0) return 2;
  return std::clamp(CPU_COUNT(&usable), 1, 4);
}

}  // namespace

Lanes::Lanes(const std::string& name, const AgentOptions& options) {
  const int bulk = options.streams > 0 ? options.streams : default_streams();
  for (int i = 0; i <= bulk; ++i) loops_.emplace_back(name);
}

Loop& Lanes::at(size_t turn, size_t stream) {
  return loops_[stream == 0 ? 0 : 1 + (turn + stream) % (loops_.size() - 1)];
}

void Lanes::stop() {
  for (Loop& loop : loops_) loop.stop();
}

StreamLink::StreamLink(Lanes& lanes, std::vector<Descriptor> sockets,
                       const Requester::Setup& setup) {
  const size_t turn = lanes.take_turn();
  for (size_t i = 0; i < sockets.size(); ++i) {
    streams_.push_back(
        std::make_shared<Requester>(lanes.at(turn, i), std::move(sockets[i]), i == 0, setup));
  }
}

std::string StreamLink::describe() const {
  return text(streams_.size() - 1, streams_.size() == 2 ? " stream" : " streams");
}

void StreamLink::wake(bool lone) {
  for (const auto& stream : std::span(streams_).first(lone ? 1 : streams_.size())) stream->wake();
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

StreamInlet::StreamInlet(Lanes& lanes, InletSetup setup, std::shared_ptr<Shortcut> shortcut)
    : lanes_(lanes),
      turn_(lanes.take_turn()),
      setup_(std::move(setup)),
      shortcut_(std::move(shortcut)) {}

StreamInlet::~StreamInlet() {
  if (shortcut_) shortcut_->sever();
  for (const auto& stream : streams_) stream->close();
}

void StreamInlet::serve(Descriptor socket) {
  if (streams_.size() > AgentOptions::kMaxStreams) {
    setup_.on_failure(
        {Code::kResource, text("this side opened over ", AgentOptions::kMaxStreams, " streams")});
    return;
  }
  Loop& lane = lanes_.at(turn_, streams_.size());
  streams_.push_back(std::make_shared<Responder>(lane, std::move(socket), setup_, shortcut_));
  streams_.back()->start();
}

}  // namespace towline::streams
