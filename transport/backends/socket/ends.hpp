#pragma once

#include <towline/transport/backends/socket/requester.hpp>
#include <towline/transport/backends/socket/responder.hpp>

// A link and an inlet made of sockets, for `tcp` and `shm` to build on. The first stream is the
// express one: it carries only urgent slices, and on a thread that carries nothing else.

namespace towline::sockets {

class StreamLink : public Link {
 public:
  StreamLink(Lanes& lanes, std::vector<Descriptor> sockets, const Requester::Setup& setup);

  std::string describe() const override;
  /// None are needed: the owner checks each slice against the peer's loans.
  std::any import_keys(std::string_view /*keys*/, uint64_t /*size*/) override { return {}; }
  void wake(WakeScope demand) override;
  void attend(const Event& ended) override { streams_.front()->attend(ended); }
  void rest() override;
  void abandon(const std::shared_ptr<Job>& job) override;
  void close() override;

 private:
  std::vector<std::shared_ptr<Requester>> streams_;
};

class StreamTargetEndpoint : public TargetEndpoint {
 public:
  StreamTargetEndpoint(Lanes& lanes, TargetEndpointSetup setup,
                       std::shared_ptr<DirectCopier> shortcut = nullptr);
  StreamTargetEndpoint(const StreamTargetEndpoint&) = delete;
  StreamTargetEndpoint& operator=(const StreamTargetEndpoint&) = delete;
  ~StreamTargetEndpoint() override;

 protected:
  void serve(Descriptor socket);

 private:
  Lanes& lanes_;
  size_t turn_;
  TargetEndpointSetup setup_;
  std::shared_ptr<DirectCopier> shortcut_;
  std::vector<std::shared_ptr<Responder>> streams_;
};

}  // namespace towline::sockets
