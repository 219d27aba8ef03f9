#pragma once

#include <algorithm>
#include <thread>

#include <towline/engine/offload/streamer.hpp>

namespace towline {

/// Says when a model may move to a new source, so that no pass sees two. One thread at a time.
class Succession {
 public:
  /// What makes the update that is waiting to take over, or has begun to. Empty if there is none.
  const std::function<Streamer::Update()>& next() const { return next_; }
  void offer(std::function<Streamer::Update()> prepare) { next_ = std::move(prepare); }
  /// Gives up an update that could not be prepared, unless it is needed to mend an earlier failure.
  void withdraw() {
    if (!torn_) next_ = nullptr;
  }

  /// Between these two, the model's tensors mix two versions.
  void begin() {
    torn_ = true;
    ++count_;
  }
  void finish() {
    torn_ = false;
    next_ = nullptr;
  }
  /// How many have begun.
  uint64_t count() const { return count_; }

  void enter_pass() { in_pass_.push_back(std::this_thread::get_id()); }
  void leave_pass() { std::erase(in_pass_, std::this_thread::get_id()); }
  bool is_any_pass_open() const { return !in_pass_.empty(); }

  /// Notes that this thread runs a block forward.
  void note_forward() {
    runner_ = std::this_thread::get_id();
    count_at_forward_ = count_;
  }
  /// Another thread cannot tell that the runner is between passes, if those are not announced.
  bool is_runner() const { return runner_ == std::this_thread::get_id(); }

  void check_whole() const {
    if (!torn_) return;
    throw InvalidArgumentError("an update failed part-way, so the weights mix two versions (call ",
                               "the model, or `update`, to try again)");
  }

  /// For a backward pass whose forward came at that `count`; by default, the latest forward.
  void check_none_since(std::optional<uint64_t> count = std::nullopt) const {
    if (count.value_or(count_at_forward_) == count_) return;
    throw InvalidArgumentError("the weights were updated between a forward pass and its backward");
  }

 private:
  std::function<Streamer::Update()> next_;
  bool torn_ = false;
  uint64_t count_ = 0;
  uint64_t count_at_forward_ = 0;
  std::vector<std::thread::id> in_pass_;
  std::thread::id runner_ = std::this_thread::get_id();
};

}  // namespace towline
