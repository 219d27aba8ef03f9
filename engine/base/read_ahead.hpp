#pragma once

#include <deque>

#include <towline/transport/transfer.hpp>

namespace towline {

/// Keeps a few reads of a numbered series in flight, and finishes them in order. LayerLoader,
/// RecordedSource, PullJob, ShareFile, and the pool's mirrors and bounce transfers use it, each
/// from one thread at a time.
///
/// `Read` stands for one read in flight. If it is a `Transfer`, destroying this object cancels the
/// reads that are left. Any other type must stop its own work when it is destroyed.
template <class Read>
class ReadAhead {
 public:
  explicit ReadAhead(size_t count) : count_(count) {}
  ReadAhead(const ReadAhead&) = delete;
  ReadAhead& operator=(const ReadAhead&) = delete;
  ~ReadAhead() {
    if constexpr (std::is_same_v<Read, Transfer>) {
      for (const Transfer& read : in_flight_) read.request_stop();
      for (const Transfer& read : in_flight_) read.cancel();
    }
  }

  /// The reads that have started and not finished, oldest first.
  std::deque<Read>& in_flight() { return in_flight_; }
  const std::deque<Read>& in_flight() const { return in_flight_; }
  /// How many reads have finished, which is also the number of the oldest one in flight.
  size_t finished() const { return finished_; }

  /// Calls `start(number)` for each next read, for as long as `has_room(number)` is true.
  template <class HasRoom, class Start>
  void fill(const HasRoom& has_room, const Start& start) {
    for (size_t next = finished_ + in_flight_.size(); next < count_ && has_room(next); ++next) {
      in_flight_.push_back(start(next));
    }
  }

  /// Counts the oldest read as finished, and drops it.
  void pop() {
    in_flight_.pop_front();
    ++finished_;
  }

  /// Runs the whole series. `finish(read, number)` waits for one read, and throws to stop them all.
  /// A read starts whenever none is in flight, whatever `has_room` says.
  template <std::predicate<size_t> HasRoom, class Start, class Finish>
  void run(const HasRoom& has_room, const Start& start, const Finish& finish) {
    for (; finished_ < count_; pop()) {
      fill([&](size_t next) { return in_flight_.empty() || has_room(next); }, start);
      finish(in_flight_.front(), finished_);
    }
  }

  /// Runs the whole series with at most `depth` reads in flight.
  template <class Start, class Finish>
  void run(size_t depth, const Start& start, const Finish& finish) {
    run([&](size_t /*next*/) { return in_flight_.size() < depth; }, start, finish);
  }

 private:
  const size_t count_;
  size_t finished_ = 0;
  std::deque<Read> in_flight_;
};

}  // namespace towline
