#pragma once

#include <deque>
#include <map>
#include <mutex>
#include <optional>

#include <towline/common/recycler.hpp>
#include <towline/common/units.hpp>
#include <towline/transport/backend/job.hpp>

namespace towline {

/// Describes which slices one path (a stream, a queue pair or a UCP endpoint) can take next.
struct SliceLimits {
  /// True if the path takes only urgent slices, so that none of them ever waits behind bulk.
  bool urgent_only = false;
  /// True if the path has bulk in flight, and so must not take an urgent slice.
  bool carries_bulk = false;
  size_t max_pieces = 1024;
  /// The path's rail. A path that has none takes slices of any affinity.
  std::optional<size_t> rail = {};
  /// If this is above `Backlog::kSliceBytes`, the slices of a long bulk queue may grow to this
  /// size.
  uint64_t max_bytes = 0;
};

/// Says which of a link's paths should be woken for a new job.
enum class WakeScope : uint8_t {
  /// The job is the only urgent one, and so small that starting it on this thread costs less than
  /// waking another.
  kTiny,
  /// The job is the only urgent one and fits in one slice, so one urgent path is enough.
  kUrgentPath,
  kAll,
};

/// Counts the slices that one path has in flight.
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

/// The queue of jobs for one peer. `Route` adds jobs, and the link's threads take slices of them.
/// Each path takes the next slice when it has room, so faster paths carry more, and what one path
/// gives up goes to the others. Urgent jobs overtake bulk jobs, and each kind stays in order. Any
/// thread may use it.
///
/// Every slice that was taken comes back through `land`, `put_back` or `drop`. Those calls can end
/// a job and run `Job::moved`, so make them with no lock held. They and `take` write the debug
/// log's line for each slice, whatever the backend.
class Backlog {
 public:
  static constexpr uint64_t kSliceBytes = kMiB;

  /// Queues `job`, whose batch must not be empty. Pass the result to `Link::wake`.
  WakeScope add(const std::shared_ptr<Job>& job, bool urgent);

  /// Keeps the slices of `affinity` on these rails from now on. Wake the rails afterwards. Until
  /// the first call, any rail takes them.
  void assign(Affinity affinity, const Rails& rails);
  /// Returns those of the `live` rails that must be woken: all for which a job is waiting, or for a
  /// narrower scope one for each affinity that has an urgent job.
  Rails rails_to_wake(const Rails& live, WakeScope scope);
  /// Returns true if any job has not ended.
  bool has_jobs();

  /// Cuts the next slice that fits `limits`, or returns nothing if there is none.
  std::optional<Slice> take(const SliceLimits& limits);

  /// Reports that the slice's bytes are in the destination.
  void land(Slice slice);
  /// Requeues a slice whose path failed with `why` and has been fenced. Wake the other paths
  /// afterwards.
  void put_back(Slice slice, const Status& why);
  /// Gives up a slice that no longer touches local memory. Its job fails with `why`, unless the job
  /// has already failed or the backlog is closed.
  void drop(Slice slice, const Status& why = {Code::kConnection, "the link closed"});

  /// Cuts no more slices from `job`. It ends with `why` when those that are out have come back.
  void fail(const std::shared_ptr<Job>& job, const Status& why);

  bool has_failed(const Job& job);

  /// Fails every job, present and future.
  void close(const Status& why);

 private:
  /// Each entry is the part of one job that has not been taken yet, as one long slice.
  using Queue = std::pmr::deque<Slice>;

  /// Each affinity has its own queues, so that no path has to look past jobs that are not for it.
  struct AffinityQueues {
    Rails rails = ~Rails();
    Queue urgent{recycler()};
    Queue bulk{recycler()};
  };

  Queue& queue_for(const Slice& slice);
  /// Queues each run of stretches that have the same affinity, or else the whole job.
  void enqueue(const std::shared_ptr<Job>& job);
  /// Returns the queue of this kind whose first job is the oldest that the path may take, or null.
  Queue* oldest_queue(Queue AffinityQueues::* kind, const SliceLimits& limits);
  static Slice cut(Queue& queue, const SliceLimits& limits);
  void end_if_done(std::unique_lock<std::mutex> lock, Job& job, const Status& failure = {});

  std::mutex mutex_;
  std::map<Affinity, AffinityQueues> queues_;
  uint64_t jobs_added_ = 0;
  uint64_t jobs_ended_ = 0;
  size_t urgent_jobs_ = 0;
  size_t urgent_streak_ = 0;
  Status closed_;
};

}  // namespace towline
