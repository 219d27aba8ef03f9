#pragma once

#include <sys/uio.h>

#include <towline/transport/backend/job.hpp>

namespace towline::sockets {

/// A way to copy straight out of the other side's memory, so that bytes need not cross the stream.
/// Any thread may use it.
class DirectCopier {
 public:
  enum class Outcome : uint8_t {
    kCopied,
    kUnable,  ///< The stream must carry these bytes.
    kDenied,  ///< And all later ones that are not mapped.
    kFenced,  ///< The other side may have reused its memory, so what was copied is void.
  };

  virtual ~DirectCopier() = default;

  /// At the initiator: carries out a slice of a read.
  virtual Outcome read(const Slice& slice) = 0;
  /// At the initiator: whether the owner can fetch writes, and the news that it no longer can.
  virtual bool target_can_fetch() const = 0;
  virtual void stop_fetches() = 0;

  /// At the owner: fills `into` from as many bytes at the initiator's `sources`.
  virtual Outcome fetch(std::span<const iovec> into, std::span<const Region> sources) = 0;

  /// Once this returns, no copy that the other side has yet to finish counts.
  virtual void fence() = 0;
  /// At the initiator, after `sever`: some fetches will never be answered. Once this returns, none
  /// that the owner has yet to start brings any bytes.
  virtual void abandon_fetches() = 0;
};

}  // namespace towline::sockets
