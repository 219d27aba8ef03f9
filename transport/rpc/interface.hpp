#pragma once

#include <towline/common/codec.hpp>
#include <towline/transport/peer.hpp>

// This is the client's side of a typed call, on top of `Peer::call`. The pool, the store, the KV
// hand-off and groups all use it, from any thread. typed_service.hpp has the server's side.

namespace towline::rpc {

/// The reply to a request that only succeeds or fails.
struct NoReply {};

/// The header of an interface whose requests carry no version.
struct NoHeader {
  void check() const {}
};

/// A call that has been sent. Any thread may use it.
template <class Reply>
class PendingReply {
 public:
  PendingReply(const Peer& peer, std::string_view service, std::string_view request)
      : answered_(peer.ask(service, request, bytes_)) {}

  /// This event ends when the reply has come, or with the reason why none will.
  const Event& answered() const { return answered_; }

  /// Waits for the reply, or throws the service's error. Views in the reply point into this object.
  Reply get() const {
    answered_.wait();
    return decode<Reply>(*bytes_);
  }

 private:
  std::shared_ptr<std::string> bytes_ = std::make_shared<std::string>();
  Event answered_;
};

/// Lists the requests that a service takes. Each request is a struct that names its `Reply` type.
///
/// On the wire a request is a default `Header`, then its position in `Requests` as one byte, then
/// its fields. So new requests go last. An interface with a single request sends no position.
/// The server calls `Header::check`, which throws if the client has another version.
template <class Header, class... Requests>
class Interface {
 public:
  /// `name` is the name that the service was added under. It must outlive this object.
  constexpr explicit Interface(std::string_view name) : name_(name) {}

  constexpr std::string_view name() const { return name_; }

  /// Sends `request`, and waits for the reply. `Request::Reply` must hold no views.
  template <class Request>
  Request::Reply call(const Peer& peer, const Request& request) const {
    return decode<typename Request::Reply>(peer.call(name_, bytes_of(request)));
  }

  /// Sends `request` without waiting. Calls to one peer are answered in order, unless deferred.
  template <class Request>
  PendingReply<typename Request::Reply> ask(const Peer& peer, const Request& request) const {
    return {peer, name_, bytes_of(request)};
  }

  /// Sends `request`, and drops its reply or error.
  template <class Request>
  void send(const Peer& peer, const Request& request) const {
    peer.send(name_, bytes_of(request));
  }

  template <class Request>
  static std::string bytes_of(const Request& request) {
    static_assert((std::is_same_v<Request, Requests> || ...), "the service has no such request");
    if constexpr (sizeof...(Requests) == 1) return encode(Header(), request);
    uint8_t position = 0;
    static_cast<void>(((std::is_same_v<Request, Requests> || (++position, false)) || ...));
    return encode(Header(), position, request);
  }

  /// Checks a request's header, and calls `visit` with a `std::type_identity` of the request's type
  /// and the bytes of its fields.
  template <class Visit>
  static void dispatch(std::string_view request, Visit visit) {
    Decoder in(request);
    in.get<Header>().check();
    const size_t wanted = sizeof...(Requests) == 1 ? 0 : in.get<uint8_t>();
    size_t position = 0;
    if (!((position++ == wanted && (visit(std::type_identity<Requests>(), in.rest()), true)) ||
          ...))
      throw FormatError("the service does not know this request (number ", wanted, ')');
  }

 private:
  std::string_view name_;
};

}  // namespace towline::rpc
