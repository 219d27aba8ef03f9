#pragma once

#include <sys/uio.h>

#include <span>
#include <string_view>

#include <towline/common/descriptor.hpp>

namespace towline::sockets {

/// A pipe through which a socket is given pages by reference, which saves the sender's copy. The
/// receiver gets whatever the pages hold when they are finally read, however much later that is.
///
/// Each bulk lane of `tcp` has one, and `Responder` sends spliced reads through it. It is empty
/// between calls, so one pipe serves all the streams of its thread. That thread must block SIGPIPE.
class SplicePipe {
 public:
  /// If the system denies it a pipe, this logs a warning, and `send` always returns 0.
  SplicePipe();

  /// Works like `writev` on a non-blocking socket, except that 0 means that the caller must copy
  /// these bytes. `parts` are the start of `total` bytes, and the socket is flushed only at their
  /// end.
  ssize_t send(int socket, std::span<const iovec> parts, size_t total);

 private:
  void discard(ssize_t bytes);
  void disable(std::string_view what);

  Descriptor write_end_;
  Descriptor read_end_;
  Descriptor dev_null_;
};

}  // namespace towline::sockets
