#include "support/data_hold.hpp"

#include <linux/filter.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <towline/common/error.hpp>
#include <towline/transport/io/address.hpp>

#include "support/machine.hpp"

namespace towline::test {
namespace {

void filter_sockets(uint16_t spared_port, bool drop) {
  for (const int socket : open_descriptors()) {
    sockaddr_in near{};
    sockaddr_in far{};
    socklen_t size = sizeof near;
    if (::getpeername(socket, reinterpret_cast<sockaddr*>(&far), &size) != 0 ||
        ::getsockname(socket, reinterpret_cast<sockaddr*>(&near), &size) != 0 ||
        far.sin_family != AF_INET || ntohs(far.sin_port) == spared_port ||
        ntohs(near.sin_port) == spared_port) {
      continue;
    }
    sock_filter drop_all = BPF_STMT(BPF_RET | BPF_K, 0);
    const sock_fprog program{1, &drop_all};
    ::setsockopt(socket, SOL_SOCKET, drop ? SO_ATTACH_FILTER : SO_DETACH_FILTER, &program,
                 sizeof program);
  }
}

}  // namespace

DataHold::DataHold(const std::string& backend, const std::string& owner) : owner_(owner) {
  if (backend == "tcp" || backend == "shm") relay_.emplace(owner);
}

DataHold::~DataHold() {
  static_cast<void>(attempt([&] { release(); }));
}

void DataHold::set(bool held) {
  if (std::exchange(held_, held) == held) return;
  if (relay_) {
    held ? relay_->hold() : relay_->release();
  } else if (in_guest()) {
    for (const int rail : {0, 1}) shape_rail(rail, held ? "loss 100%" : "");
  } else {
    filter_sockets(Address::parse(owner_).port, held);
  }
}

}  // namespace towline::test
