#pragma once

#include <condition_variable>
#include <map>
#include <thread>

#include <towline/common/error.hpp>
#include <towline/storage/memory/device.hpp>

namespace towline {

/// Keeps passes through a model and changes to its weights apart. Any number of threads may be in
/// passes, which nest. A change that is waiting goes before new passes.
class Gate {
 public:
  /// Waits while it is shut, or throws what `shut` or `open` was given.
  void enter();
  /// `work` is what the pass has left for devices to do.
  void leave(const Marks& work);

  /// Returns once no pass is running, on any device. Until `open`, passes throw `refusal`; or if
  /// that is ok, wait.
  void shut(Status refusal);
  /// Until the next `shut`, passes throw `verdict` unless it is ok.
  void open(Status verdict);

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  /// How deep each thread is.
  std::map<std::thread::id, int> passes_;
  /// The last of each stream.
  std::map<const void*, std::shared_ptr<const Mark>> marks_;
  /// The thread that has shut it, if any.
  std::thread::id changer_;
  Status refusal_;
};

}  // namespace towline
