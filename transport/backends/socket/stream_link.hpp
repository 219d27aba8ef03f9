#pragma once

#include <towline/common/debug.hpp>
#include <towline/transport/backends/socket/lanes.hpp>
#include <towline/transport/backends/socket/requester.hpp>

namespace towline::sockets {

/// A link that is made of sockets, with a `Requester` for each. The backend `tcp` uses it as it is,
/// and `shm` derives from it. The first stream carries only urgent slices, on a lane that carries
/// nothing else. `Route` calls it, and any thread may use it.
class StreamLink : public Link {
 public:
  StreamLink(Lanes& lanes, std::vector<Descriptor> sockets, const LinkSetup& setup,
             const std::shared_ptr<DirectCopier>& copier = nullptr) {
    const size_t offset = lanes.next_offset();
    for (size_t i = 0; i < sockets.size(); ++i) {
      streams_.push_back(std::make_shared<Requester>(
          lanes.at(offset, i).loop, std::move(sockets[i]), i == 0 ? nullptr : streams_.front(),
          setup, copier, lanes.stall_timeout()));
    }
    TOWLINE_DEBUG("link to ", setup.peer, ": opened ", streams_.size(), " streams");
  }

  std::string describe() const override {
    return text(streams_.size() - 1, streams_.size() == 2 ? " stream" : " streams");
  }

  /// Streams need no keys, because the target checks each slice against the peer's leases.
  std::any import_keys(std::string_view /*keys*/, uint64_t /*size*/) override { return {}; }

  uint64_t chunks_in_flight() const override { return streams_.size() - 1; }

  void wake(WakeScope scope) override {
    scope == WakeScope::kTiny ? streams_.front()->wake_here() : streams_.front()->wake();
    if (scope != WakeScope::kAll) return;
    for (const auto& stream : std::span(streams_).subspan(1)) stream->wake();
  }

  void attend(const Event& ended) override { streams_.front()->busy_poll(ended); }

  void rest() override {
    for (const auto& stream : streams_) stream->pause();
  }

  void abandon(const std::shared_ptr<Job>& job) override {
    for (const auto& stream : streams_) stream->abandon(job);
  }

  void close() override {
    for (const auto& stream : streams_) stream->close();
  }

 private:
  std::vector<std::shared_ptr<Requester>> streams_;
};

}  // namespace towline::sockets
