#pragma once

#include <deque>
#include <map>
#include <mutex>
#include <optional>

#include <towline/common/recycler.hpp>
#include <towline/common/units.hpp>
#include <towline/transport/backend/job.hpp>

namespace towline {

/// What one carrier (a stream, a queue pair, an endpoint) may be given next.
struct SliceLimits {
  /// Takes only urgent slices, so that none ever waits behind bulk in its queue.
  bool urgent_only = false;
  /// Has bulk in flight, and so takes no urgent slice.
  bool carries_bulk = false;
  size_t max_pieces = 1024;
  /// Its rail, and those that are alive. A job stays on its near rails while any of them is.
  Rails rail = kAllRails;
  Rails alive = kAllRails;
  /// Above `Backlog::kSliceBytes`, it lets slices of a long bulk queue grow to this.
  uint64_t max_bytes = 0;
};

/// Who should be woken for a new job.
enum class WakeScope : uint8_t {
  kTiny,  ///< The only urgent job, and so small that starting it costs less than waking a thread.
  kUrgentCarrier,  ///< The only urgent job, and one slice: one express carrier is enough.
  kAll,
};

/// What one carrier has in flight.
class InFlightSlices {
 public:
  void add(const Slice& slice) {
    bytes_ += slice.bytes;
    bulk_ += slice.urgent ? 0 : 1;
  }

  void remove(const Slice& slice) {
    bytes_ -= slice.bytes;
    bulk_ -= slice.urgent ? 0 : 1;
  }

  uint64_t bytes() const { return bytes_; }
  bool has_bulk() const { return bulk_ > 0; }

 private:
  uint64_t bytes_ = 0;
  size_t bulk_ = 0;
};

/// The jobs for one peer. Each carrier takes the next slice when it has room for one, so those that
/// drain faster carry more, and what one gives up goes to the others. Urgent jobs pass bulk ones;
/// each kind is otherwise in order. Any thread may use it.
///
/// Every slice that was taken comes back through `land`, `put_back` or `drop`. Those calls can end
/// a job, and run its owner's code, so make them with no lock held.
class Backlog {
 public:
  static constexpr uint64_t kSliceBytes = kMiB;

  /// `job` has a batch that is not empty.
  WakeScope add(const std::shared_ptr<Job>& job, bool urgent);

  std::optional<Slice> take(const SliceLimits& limits);

  /// Its bytes are in the destination.
  void land(Slice slice);
  /// Its path failed with `why` and has been fenced. Wake the other carriers afterwards.
  void put_back(Slice slice, const Status& why);
  /// It touches local memory no more, and its job has failed: with `why`, unless for another cause.
  void drop(Slice slice, const Status& why = {Code::kConnection, "the link closed"});

  /// Cuts no more slices from `job`. It ends with `why` when those that are out have come back.
  void fail(const std::shared_ptr<Job>& job, const Status& why);

  bool has_failed(const Job& job);

  /// Fails every job, present and future.
  void close(const Status& why);

 private:
  /// What is still to be taken of each job, as one long slice.
  using Queue = std::pmr::deque<Slice>;

  /// A queue for each set of near rails, so that no carrier has to look past jobs that are not for
  /// it.
  using Queues = std::map<Rails, Queue>;

  Queue& queue_for(const Job& job);
  /// The one whose first job is the oldest that the carrier may take. Null if there is none.
  static Queue* oldest_queue(Queues& queues, const SliceLimits& limits);
  static Slice cut(Queue& queue, const SliceLimits& limits);
  void end_if_done(std::unique_lock<std::mutex> lock, Job& job, const Status& failure = {});

  std::mutex mutex_;
  Queues urgent_;
  Queues bulk_;
  uint64_t jobs_added_ = 0;
  size_t urgent_jobs_ = 0;
  size_t urgent_streak_ = 0;
  Status closed_;
};

}  // namespace towline
