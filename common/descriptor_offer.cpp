#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <map>
#include <mutex>
#include <thread>

#include <towline/common/descriptor_offer.hpp>
#include <towline/common/process.hpp>
#include <towline/common/random.hpp>

// A request is one datagram. Its label is the offer's secret plus the index, and it carries the
// socket on which the answer is to come. A refusal closes that socket.

namespace towline {
namespace {

bool await_socket(const Descriptor& socket, int16_t events, int milliseconds) {
  pollfd watched{socket.get(), events, 0};
  int ready = 0;
  while ((ready = ::poll(&watched, 1, milliseconds)) < 0 && errno == EINTR) continue;
  return ready > 0;
}

}  // namespace

class DescriptorOffer::OfferServer {
 public:
  /// Returns this process's server. It is never destroyed, and a forked child gets a new one.
  static OfferServer& get() {
    static std::atomic<OfferServer*> current = nullptr;
    OfferServer* found = current;
    if (found != nullptr && !found->process_.inherited()) return *found;
    auto fresh = std::make_unique<OfferServer>();
    return current.compare_exchange_strong(found, fresh.get()) ? *fresh.release() : *found;
  }

  SocketName name() const { return name_; }

  uint64_t add(uint64_t count, Make make) {
    const auto secret = random_value<uint64_t>();
    const std::scoped_lock lock(mutex_);
    if (!is_running_) std::thread([this] { run(); }).detach();
    is_running_ = true;
    offers_[secret] = std::pair(count, std::move(make));
    return secret;
  }

  void remove(uint64_t secret) {
    if (process_.inherited()) return;
    const std::scoped_lock lock(mutex_);
    offers_.erase(secret);
  }

 private:
  void run() {
    ::pthread_setname_np(::pthread_self(), "towline-offers");
    while (true) {
      if (await_socket(socket_, POLLIN, -1)) static_cast<void>(attempt([&] { answer(); }));
    }
  }

  void answer() {
    const std::optional<DescriptorMessage> request = receive_descriptors(socket_);
    if (!request || request->descriptors.empty()) return;
    const std::scoped_lock lock(mutex_);
    const auto offer = offers_.lower_bound(request->label);
    if (offer == offers_.end()) return;
    const auto& [count, make] = offer->second;
    const uint64_t index = request->label - offer->first;
    if (index >= count) return;
    const Descriptor made = make(index);
    send_descriptors(request->descriptors[0], 0, std::array{made.get()});
  }

  const ProcessMark process_;
  const SocketName name_ = random_value<SocketName>();
  const Descriptor socket_ = receive_datagrams_at(name_);
  std::mutex mutex_;
  bool is_running_ = false;
  /// Maps each secret, from the highest down, to its offer's count and function.
  std::map<uint64_t, std::pair<uint64_t, Make>, std::greater<>> offers_;
};

DescriptorOffer::DescriptorOffer(uint64_t count, Make make)
    : server_(OfferServer::get()), secret_(server_.add(count, std::move(make))) {}

DescriptorOffer::~DescriptorOffer() { server_.remove(secret_); }

DescriptorTicket DescriptorOffer::ticket() const { return {server_.name(), secret_}; }

Descriptor fetch_descriptor(const DescriptorTicket& ticket, uint64_t index) {
  constexpr int kPatienceMilliseconds = 2000;
  auto [ours, theirs] = socket_pair(SOCK_SEQPACKET);
  Descriptor server;
  bool is_asked = false;
  // The server's queue holds only a few requests, so this one may have to wait for room.
  for (bool may_ask = attempt([&] { server = send_datagrams_to(ticket.server); }).ok(); may_ask;) {
    is_asked = send_descriptors(server, ticket.secret + index, std::array{theirs.get()});
    may_ask = !is_asked && errno == EAGAIN && await_socket(server, POLLOUT, kPatienceMilliseconds);
  }
  theirs = {};
  std::optional<DescriptorMessage> answer;
  if (is_asked && await_socket(ours, POLLIN, kPatienceMilliseconds))
    answer = receive_descriptors(ours);
  if (!answer || answer->descriptors.empty()) {
    throw ResourceError("the other process did not hand over its memory's descriptor");
  }
  return std::move(answer->descriptors[0]);
}

}  // namespace towline
