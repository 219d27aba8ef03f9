#pragma once

#include <map>

#include <towline/transport/control/channel.hpp>
#include <towline/transport/control/server.hpp>

namespace towline {

/// The owner's side of one peer's Connection. It belongs to the control thread.
class Session : public std::enable_shared_from_this<Session> {
 public:
  Session(Server& server, SessionId id, Descriptor socket);

  void start();
  /// Takes a data stream that joined this session.
  void adopt(Descriptor stream);
  /// Asks the peer to release a grant, if it holds it.
  void recall(GrantId grant);
  /// Fences the peer, telling it why, and returns its loans.
  void close(const std::string& reason);

 private:
  class Loans;
  /// Only touched through `in_order_`.
  using Services = std::map<std::string, std::unique_ptr<Service>, std::less<>>;

  /// The last step of a request, on the control thread. It returns the reply.
  using Finish = std::function<std::string()>;

  void handle(Message message);
  /// Runs `work`, which may block, on a worker.
  void answer_later(uint64_t id, std::function<Finish()> work);
  void link(const Message& request);
  void open(const Message& request);
  void call(Message request);
  void reply(uint64_t id, const Status& status, std::string body = {});

  Server& server_;
  SessionId id_;
  Channel channel_;
  bool closed_ = false;
  Backend* backend_ = nullptr;
  std::unique_ptr<Inlet> inlet_;
  std::shared_ptr<Loans> loans_;
  std::function<bool(Task)> in_order_;
  Services services_;
};

}  // namespace towline
