#pragma once

#include <towline/transport/streams/requester.hpp>
#include <towline/transport/streams/responder.hpp>

// A link and an inlet made of sockets, for `tcp` and `shm` to build on. The first stream is the
// express one: it carries only urgent slices, and on a thread that carries nothing else.

namespace towline::streams {

class StreamLink : public Link {
 public:
  StreamLink(Lanes& lanes, std::vector<Descriptor> sockets, const Requester::Setup& setup);

  std::string describe() const override;
  /// None are needed: the owner checks each slice against the peer's loans.
  std::any import_keys(std::string_view /*keys*/, uint64_t /*size*/) override { return {}; }
  void wake(Demand demand) override;
  void attend(const Event& ended) override { streams_.front()->attend(ended); }
  void rest() override;
  void abandon(const std::shared_ptr<Job>& job) override;
  void close() override;

 private:
  std::vector<std::shared_ptr<Requester>> streams_;
};

class StreamInlet : public Inlet {
 public:
  StreamInlet(Lanes& lanes, InletSetup setup, std::shared_ptr<Shortcut> shortcut = nullptr);
  StreamInlet(const StreamInlet&) = delete;
  StreamInlet& operator=(const StreamInlet&) = delete;
  ~StreamInlet() override;

 protected:
  void serve(Descriptor socket);

 private:
  Lanes& lanes_;
  size_t turn_;
  InletSetup setup_;
  std::shared_ptr<Shortcut> shortcut_;
  std::vector<std::shared_ptr<Responder>> streams_;
};

}  // namespace towline::streams
