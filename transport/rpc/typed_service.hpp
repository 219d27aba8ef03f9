#pragma once

#include <towline/transport/rpc/interface.hpp>
#include <towline/transport/service.hpp>

namespace towline::rpc {

template <class Handler, class Request>
concept Starts = requires(Handler& handler, Request request) { handler.start(std::move(request)); };
template <class Handler, class Request>
concept Handles =
    requires(Handler& handler, Request request) { handler.handle(std::move(request)); };

/// The server's side of an `Interface`. It decodes each request, and passes it to `Handler`, which
/// derives from this class. The services of the pool, its directory, the store, KV hand-offs and
/// groups are all of this kind. A session calls it on a worker thread, one request at a time.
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
    Api::dispatch(request,
                  [&](auto kind, std::string_view body) { ready = start_one(kind, body); });
    return ready;
  }

  std::string answer(std::string_view request) final {
    std::string reply;
    Api::dispatch(request,
                  [&](auto kind, std::string_view body) { reply = handle_one(kind, body); });
    return reply;
  }

 private:
  friend Handler;
  TypedService() = default;

  template <class Request>
  std::optional<Event> start_one(std::type_identity<Request>, std::string_view body) {
    if constexpr (Starts<Handler, Request>) return handler<Request>().start(decode<Request>(body));
    return std::nullopt;
  }

  template <class Request>
  std::string handle_one(std::type_identity<Request>, std::string_view body) {
    if constexpr (!std::is_same_v<typename Request::Reply, NoReply>) {
      return encode<typename Request::Reply>(handler<Request>().handle(decode<Request>(body)));
    } else if constexpr (Handles<Handler, Request> || !Starts<Handler, Request>) {
      handler<Request>().handle(decode<Request>(body));
    }
    return {};
  }

  /// This is a template so that Clang looks a method up only for a request that uses it.
  template <class Request>
  auto& handler() {
    return static_cast<Handler&>(*this);
  }
};

}  // namespace towline::rpc
