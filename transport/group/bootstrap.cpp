#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/udp.hpp>
#include <sys/stat.h>

#include <algorithm>
#include <fstream>

#include <towline/common/system.hpp>
#include <towline/common/wait.hpp>
#include <towline/transport/group/bootstrap.hpp>
#include <towline/transport/io/address.hpp>

namespace towline {
namespace {

/// Returns a string that is the same for processes that share a loopback interface.
std::string host_identity() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  struct stat network{};
  ::stat("/proc/self/ns/net", &network);
  return text(boot, ' ', network.st_ino);
}

/// Returns the local address that packets to `host` would leave from, or "" if that is unknown or
/// is a loopback address.
std::string address_towards(const std::string& host) try {
  using Udp = boost::asio::ip::udp;
  if (host.empty()) return {};
  boost::asio::io_context context(1);
  Udp::socket socket(context);
  // Connecting a datagram socket picks the route, and sends nothing.
  socket.connect(*Udp::resolver(context).resolve(host, "9").begin());
  const auto local = socket.local_endpoint().address();
  return local.is_loopback() ? "" : local.to_string();
} catch (const boost::system::system_error&) {
  return {};
}

}  // namespace

Bootstrap::Bootstrap(Rendezvous& rendezvous, int rank, int size, Duration limit)
    : rendezvous_(rendezvous), rank_(rank), size_(size), limit_(limit) {
  if (rank_ == 0) return;
  rendezvous_.set(text("knock/", rank_), prefix_);
  std::optional<std::string> received;
  await(0, [&] { return (received = rendezvous_.find("welcome/" + prefix_)).has_value(); });
  prefix_ = received.value_or("");
}

void Bootstrap::await(int rank, const std::function<bool()>& ready) const {
  using std::chrono::milliseconds;
  for (Duration pause = milliseconds(1); !ready();
       pause = std::min<Duration>(2 * pause, milliseconds(50))) {
    if (Clock::now() - start_ > limit_) {
      throw TimeoutError("rank ", rank, " did not join the group within ", format_duration(limit_));
    }
    pause_interruptibly(pause);
  }
}

std::vector<std::string> Bootstrap::all_gather(const std::string& topic, const std::string& mine) {
  const auto key = [&](int rank) { return text(prefix_, '/', topic, '/', rank); };
  rendezvous_.set(key(rank_), mine);
  std::vector<std::string> all;
  for (int rank = 0; rank < size_; ++rank) {
    std::optional<std::string> value;
    await(rank, [&] {
      value = rendezvous_.find(key(rank));
      const bool sends_prefix = rank_ == 0 && !all_joined_;
      for (int late = rank; sends_prefix && !value && late < size_; ++late) {
        const std::optional<std::string> nonce = rendezvous_.find(text("knock/", late));
        if (nonce) rendezvous_.set("welcome/" + *nonce, prefix_);
      }
      return value.has_value();
    });
    all.push_back(value.value_or(""));
  }
  all_joined_ = true;
  return all;
}

std::string Bootstrap::choose_listen() {
  const std::string here = host_identity();
  if (std::ranges::count(all_gather("host", here), here) == size_) return AgentOptions().listen;
  const std::string routed = address_towards(environment("MASTER_ADDR"));
  return Address{routed.empty() ? "0.0.0.0" : routed, 0}.str();
}

std::vector<std::string> Bootstrap::share_addresses(const std::string& address,
                                                    const Status& failure) {
  constexpr char kFailed = '!';
  const std::vector<std::string> all =
      all_gather("address", failure.ok() ? address : kFailed + failure.message());
  failure.check();
  for (int rank = 0; rank < size_; ++rank) {
    if (all[rank].starts_with(kFailed)) {
      throw RankError("rank ", rank, " cannot start its agent: ", printable(all[rank].substr(1)));
    }
  }
  return all;
}

}  // namespace towline
