#pragma once

#include <sys/uio.h>

#include <cstddef>
#include <span>
#include <vector>

#include <towline/common/error.hpp>
#include <towline/common/recycler.hpp>
#include <towline/transport/backends/socket/splice_pipe.hpp>

namespace towline::sockets {

/// Returns the error for a stream whose peer has closed it.
inline Status hung_up() {
  return {Code::kConnection, "the peer closed the connection (did it exit?)"};
}

/// A list of scattered bytes that are still to be sent or received on a non-blocking socket.
/// `Requester` and `Responder` use it, each on its own lane.
class IoList {
 public:
  void append(const void* data, size_t size);
  void clear();

  bool done() const { return next_ == parts_.size(); }
  /// Returns the number of bytes that are still to move.
  size_t size() const { return size_; }
  std::span<const iovec> parts() const { return std::span(parts_).subspan(next_); }

  /// Each moves bytes until the list is done or the socket would block.
  Status send(int socket, SplicePipe* splice_pipe = nullptr);
  Status receive(int socket);

  /// Replaces what is left with a buffer of the list's own, so that the caller's memory can be
  /// released while the stream stays in step. With `keep_contents`, the bytes are copied into it.
  void detach(bool keep_contents);

 private:
  template <class Call>
  Status pump(Call call);
  void advance(size_t bytes);

  std::pmr::vector<iovec> parts_{recycler()};
  size_t next_ = 0;
  size_t size_ = 0;
  std::vector<std::byte> own_;
};

}  // namespace towline::sockets
