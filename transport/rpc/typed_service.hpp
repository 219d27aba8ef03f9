#pragma once

#include <towline/transport/rpc/interface.hpp>
#include <towline/transport/service.hpp>

namespace towline::rpc {

/// The server's side of an `Interface`. It decodes each request, and passes it to `Handler`, which
/// derives from this class. A session calls it on a worker thread, one request at a time.
///
/// For each kind of request, `Handler` has one or both of these public methods:
///
///     std::optional<Event> start(const Request&);  // The reply waits for the event, if any.
///     Request::Reply handle(const Request&);       // It may return void in place of NoReply.
template <class Handler, class Api>
class TypedService : public Service {
 public:
  std::optional<Event> defer(std::string_view request) final {
    std::optional<Event> ready;
    Api::dispatch(request, [&]<class Request>(std::type_identity<Request>, std::string_view body) {
      if constexpr (has_start<Request>()) ready = handler().start(decode<Request>(body));
    });
    return ready;
  }

  std::string answer(std::string_view request) final {
    std::string reply;
    Api::dispatch(request, [&]<class Request>(std::type_identity<Request>, std::string_view body) {
      if constexpr (!std::is_same_v<typename Request::Reply, NoReply>) {
        reply = encode<typename Request::Reply>(handler().handle(decode<Request>(body)));
      } else if constexpr (has_handle<Request>() || !has_start<Request>()) {
        handler().handle(decode<Request>(body));
      }
    });
    return reply;
  }

 private:
  friend Handler;
  TypedService() = default;

  template <class Request>
  static constexpr bool has_start() {
    return requires(Handler& handler, Request request) { handler.start(std::move(request)); };
  }
  template <class Request>
  static constexpr bool has_handle() {
    return requires(Handler& handler, Request request) { handler.handle(std::move(request)); };
  }

  Handler& handler() { return static_cast<Handler&>(*this); }
};

}  // namespace towline::rpc
