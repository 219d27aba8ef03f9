#pragma once

#include <sys/uio.h>

#include <span>
#include <string_view>

#include <towline/common/descriptor.hpp>

namespace towline::sockets {

/// A pipe through which a socket is given pages by reference, which spares the sender's copy. The
/// receiver gets whatever they hold when they are finally read, however much later that is.
///
/// It is empty between calls, so one serves all the streams of a thread. That thread must block
/// SIGPIPE.
class SplicePipe {
 public:
  /// Where the system denies it a pipe, it warns, and takes nothing.
  SplicePipe();

  /// As `writev` on a non-blocking socket, but that 0 means that these bytes must be copied.
  /// `parts` are the start of `total` bytes, of which only the last need be pushed out at once.
  ssize_t send(int socket, std::span<const iovec> parts, size_t total);

 private:
  void discard(ssize_t bytes);
  void disable(std::string_view what);

  Descriptor write_end_;
  Descriptor read_end_;
  Descriptor dev_null_;
};

}  // namespace towline::sockets
