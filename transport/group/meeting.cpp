#include <netdb.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <fstream>

#include <towline/common/descriptor.hpp>
#include <towline/common/random.hpp>
#include <towline/common/system.hpp>
#include <towline/common/wait.hpp>
#include <towline/transport/group/meeting.hpp>
#include <towline/transport/io/address.hpp>

namespace towline {
namespace {

/// The same for processes that share a loopback interface.
std::string host_identity() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  struct stat network{};
  ::stat("/proc/self/ns/net", &network);
  return text(boot, ' ', network.st_ino);
}

/// The local address that packets to `host` would leave from. Empty if unknown or loopback.
std::string address_towards(const std::string& host) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_DGRAM;
  addrinfo* first = nullptr;
  if (host.empty() || ::getaddrinfo(host.c_str(), "9", &hints, &first) != 0) return {};
  const std::shared_ptr<addrinfo> found(first, ::freeaddrinfo);
  // Connecting a datagram socket picks the route, and sends nothing.
  const Descriptor socket(::socket(found->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  sockaddr_storage local{};
  auto* generic = reinterpret_cast<sockaddr*>(&local);
  socklen_t size = sizeof local;
  std::array<char, NI_MAXHOST> spelled{};
  if (::connect(socket.get(), found->ai_addr, found->ai_addrlen) != 0 ||
      ::getsockname(socket.get(), generic, &size) != 0 ||
      ::getnameinfo(generic, size, spelled.data(), spelled.size(), nullptr, 0, NI_NUMERICHOST) !=
          0) {
    return {};
  }
  const std::string address = spelled.data();
  return address.starts_with("127.") || address == "::1" ? "" : address;
}

}  // namespace

Meeting::Meeting(Rendezvous& rendezvous, int rank, int size, Duration limit)
    : rendezvous_(rendezvous), rank_(rank), size_(size), limit_(limit) {}

void Meeting::await(int rank, const std::function<bool()>& ready) const {
  using std::chrono::milliseconds;
  for (Duration pause = milliseconds(1); !ready();
       pause = std::min<Duration>(2 * pause, milliseconds(50))) {
    if (Clock::now() - start_ > limit_) {
      throw TimeoutError("rank ", rank, " did not join the group within ", format_duration(limit_));
    }
    pause_interruptibly(pause);
  }
}

void Meeting::learn_name() {
  name_ = text(random_value<uint64_t>());
  if (rank_ == 0) return;
  rendezvous_.set(text("knock/", rank_), name_);
  std::optional<std::string> told;
  await(0, [&] { return (told = rendezvous_.find("welcome/" + name_)).has_value(); });
  name_ = told.value_or("");
}

void Meeting::welcome(int rank) {
  const std::optional<std::string> knock = rendezvous_.find(text("knock/", rank));
  if (knock) rendezvous_.set("welcome/" + *knock, name_);
}

std::vector<std::string> Meeting::share(const std::string& topic, const std::string& mine) {
  const auto key = [&](int rank) { return text(name_, '/', topic, '/', rank); };
  rendezvous_.set(key(rank_), mine);
  std::vector<std::string> all;
  for (int rank = 0; rank < size_; ++rank) {
    std::optional<std::string> value;
    await(rank, [&] {
      value = rendezvous_.find(key(rank));
      const bool hosting = rank_ == 0 && !all_here_;
      for (int late = rank; hosting && !value && late < size_; ++late) welcome(late);
      return value.has_value();
    });
    all.push_back(value.value_or(""));
  }
  all_here_ = true;
  return all;
}

std::string Meeting::choose_listen() {
  learn_name();
  const std::string here = host_identity();
  if (std::ranges::count(share("host", here), here) == size_) return AgentOptions().listen;
  const std::string routed = address_towards(environment("MASTER_ADDR"));
  return Address{routed.empty() ? "0.0.0.0" : routed, 0}.str();
}

std::vector<std::string> Meeting::share_addresses(const std::string& address,
                                                  const Status& failure) {
  constexpr char kFailed = '!';
  const std::vector<std::string> all =
      share("address", failure.ok() ? address : kFailed + failure.message());
  failure.check();
  for (int rank = 0; rank < size_; ++rank) {
    if (all[rank].starts_with(kFailed)) {
      throw RankError("rank ", rank, " cannot start its agent: ", printable(all[rank].substr(1)));
    }
  }
  return all;
}

}  // namespace towline
