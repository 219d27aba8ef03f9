#pragma once

#include <sys/uio.h>

#include <towline/transport/backend/job.hpp>

namespace towline::sockets {

/// Copies straight out of the other process's memory, so that bytes need not cross the stream.
/// `PeerProcess` implements it for `shm`, and `Requester` and `Responder` call it on their lanes.
/// Any thread may use it.
class DirectCopier {
 public:
  enum class Outcome : uint8_t {
    kCopied,
    kUnable,  ///< The stream must carry these bytes.
    kDenied,  ///< The stream must carry these bytes, and all later ones that are not mapped.
    kFenced,  ///< The other side may have reused its memory, so what was copied is void.
  };

  virtual ~DirectCopier() = default;

  /// Carries out one slice of a read. The initiator calls this.
  virtual Outcome read(const Slice& slice) = 0;
  /// The initiator uses these to ask whether the target can fetch writes, and to record that it no
  /// longer can.
  virtual bool target_can_fetch() const = 0;
  virtual void stop_fetches() = 0;

  /// Fills `into` from the initiator's addresses `sources`, which have the same total size. The
  /// target calls this.
  virtual Outcome fetch(std::span<const iovec> into, std::span<const Region> sources) = 0;

  /// Fences the other side. Once this returns, any copy that it has yet to finish is void.
  virtual void fence() = 0;
  /// The initiator calls this after `fence` if some fetches will never be answered. Once it
  /// returns, a fetch that the target has yet to start copies nothing.
  virtual void abandon_fetches() = 0;
};

}  // namespace towline::sockets
