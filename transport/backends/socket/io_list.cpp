#include <sys/socket.h>

#include <algorithm>
#include <cstring>

#include <towline/common/system.hpp>
#include <towline/transport/backends/socket/io_list.hpp>

namespace towline::sockets {
namespace {

// The kernel copies the whole list in on each call, however little of it then moves.
constexpr size_t kPartsPerCall = 256;

}  // namespace

void IoList::append(const void* data, size_t size) {
  if (size == 0) return;
  size_ += size;
  if (!done() && static_cast<char*>(parts_.back().iov_base) + parts_.back().iov_len == data) {
    parts_.back().iov_len += size;
  } else {
    parts_.push_back({const_cast<void*>(data), size});
  }
}

void IoList::clear() {
  parts_.clear();
  next_ = size_ = 0;
}

template <class Call>
Status IoList::pump(Call call) {
  while (!done()) {
    msghdr message{};
    message.msg_iov = &parts_[next_];
    message.msg_iovlen = std::min(parts().size(), kPartsPerCall);
    const ssize_t moved = call(&message);
    if (moved > 0) {
      advance(moved);
    } else if (moved == 0 || errno == ECONNRESET || errno == EPIPE) {
      return hung_up();
    } else if (errno == EAGAIN) {
      break;
    } else if (errno != EINTR) {
      // A fault lies in this process's own memory, so like a shortage it is not the peer's doing.
      const Code code = is_shortage(errno) || errno == EFAULT ? Code::kResource : Code::kConnection;
      return Status::of(code, "a data stream failed: ", errno_text(errno));
    }
  }
  return {};
}

Status IoList::send(int socket, SplicePipe* splice_pipe) {
  return pump([&](msghdr* message) {
    const ssize_t spliced =
        splice_pipe == nullptr
            ? 0
            : splice_pipe->send(socket, {message->msg_iov, message->msg_iovlen}, size_);
    return spliced != 0 ? spliced : ::sendmsg(socket, message, MSG_NOSIGNAL);
  });
}

Status IoList::receive(int socket) {
  return pump([&](msghdr* message) { return ::recvmsg(socket, message, 0); });
}

void IoList::advance(size_t bytes) {
  size_ -= bytes;
  while (bytes > 0 && bytes >= parts_[next_].iov_len) bytes -= parts_[next_++].iov_len;
  if (bytes == 0) return;
  iovec& part = parts_[next_];
  part = {static_cast<char*>(part.iov_base) + bytes, part.iov_len - bytes};
}

void IoList::detach(bool keep_contents) {
  std::vector<std::byte> buffer(size_);
  std::byte* at = buffer.data();
  for (size_t index = next_; keep_contents && index < parts_.size(); ++index) {
    std::memcpy(at, parts_[index].iov_base, parts_[index].iov_len);
    at += parts_[index].iov_len;
  }
  own_ = std::move(buffer);
  clear();
  append(own_.data(), own_.size());
}

}  // namespace towline::sockets
