#include <dirent.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <memory>

#include <towline/common/parse.hpp>
#include <towline/transport/backends/libfabric/socket_cutter.hpp>

namespace towline::libfabric {
namespace {

int socket_option(int socket, int name) {
  int value = 0;
  socklen_t size = sizeof value;
  ::getsockopt(socket, SOL_SOCKET, name, &value, &size);
  return value;
}

bool is_at_address(int socket, std::string_view address) {
  sockaddr_storage bound{};
  socklen_t size = sizeof bound;
  return ::getsockname(socket, reinterpret_cast<sockaddr*>(&bound), &size) == 0 &&
         std::string_view(reinterpret_cast<const char*>(&bound), size) == address;
}

ino_t inode_of(int descriptor) {
  struct stat status{};
  return ::fstat(descriptor, &status) == 0 && S_ISSOCK(status.st_mode) ? status.st_ino : 0;
}

}  // namespace

SocketCutter::SocketCutter(std::string_view address) {
  const std::unique_ptr<DIR, int (*)(DIR*)> folder(::opendir("/proc/self/fd"), ::closedir);
  size_t count = 0;
  while (const dirent* entry = folder ? ::readdir(folder.get()) : nullptr) {
    const int socket = to_number<int>(entry->d_name).value_or(-1);
    if (!is_at_address(socket, address) || socket_option(socket, SO_TYPE) != SOCK_STREAM) continue;
    const bool listens = socket_option(socket, SO_ACCEPTCONN) != 0;
    if (!listens && count < room_.size()) room_.at(count++) = {socket, inode_of(socket)};
    ::shutdown(socket, SHUT_RDWR);
  }
  connections_ = std::span(room_).first(count);
}

SocketCutter::~SocketCutter() {
  for (const CutSocket& socket : connections_) {
    if (socket.is_open()) ::close(socket.descriptor);
  }
}

bool SocketCutter::any_open() const {
  return std::ranges::any_of(connections_, &CutSocket::is_open);
}

bool SocketCutter::CutSocket::is_open() const {
  return inode != 0 && inode_of(descriptor) == inode;
}

}  // namespace towline::libfabric
