#pragma once

#include <deque>
#include <mutex>
#include <optional>

#include <towline/transport/backend.hpp>
#include <towline/transport/tcp/io_list.hpp>

namespace towline::tcp {

/// A batch that is being cut into slices. Its backlog's lock guards it.
class Job {
 public:
  explicit Job(Batch batch) : batch_(std::move(batch)) {}

 private:
  friend class Backlog;

  Batch batch_;
  Plan::Cursor cursor_{batch_.plan};
  Memory::Locator local_{batch_.local};
  size_t slices_out_ = 0;
  Status failure_;
  bool ended_ = false;
};

/// One request on one stream.
struct Slice {
  /// Null once the slice has been detached from the job's memory.
  std::shared_ptr<Job> job;
  std::shared_ptr<const Lease> lease;
  uint64_t bytes = 0;
  /// What `outgoing` starts with, then the byte that acknowledges a write.
  std::vector<std::byte> framing;
  IoList outgoing;
  IoList incoming;
};

/// A link's batches, in order. Each stream takes the next slice when it has room for one, so faster
/// streams carry more. Any thread may use it.
class Backlog {
 public:
  static constexpr uint64_t kSliceBytes = kMiB;

  /// True when it is the only job under way.
  bool add(const std::shared_ptr<Job>& job);

  std::optional<Slice> take();

  /// A slice of `job` touches its memory no more. Unless it was `answered`, the job has failed.
  void give_back(const std::shared_ptr<Job>& job, bool answered);

  /// Cuts no more slices from `job`. It ends with `why` when those that are out have come back.
  void fail(const std::shared_ptr<Job>& job, Status why);

  /// Fails every job, present and future.
  void close(const Status& why);

 private:
  void settle(std::unique_lock<std::mutex> lock, Job& job);

  std::mutex mutex_;
  std::deque<std::shared_ptr<Job>> uncut_;
  size_t live_ = 0;
  Status closed_;
};

}  // namespace towline::tcp
