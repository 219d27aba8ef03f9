#include <boost/asio/bind_allocator.hpp>
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/posix/stream_descriptor.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <fcntl.h>
#include <sys/socket.h>

#include <deque>
#include <mutex>
#include <shared_mutex>
#include <thread>
#include <utility>
#include <vector>

#include <towline/common/error.hpp>
#include <towline/common/process.hpp>
#include <towline/common/recycler.hpp>
#include <towline/transport/io/loop.hpp>
#include <towline/transport/io/task_thread.hpp>

namespace towline {
namespace {

namespace asio = boost::asio;
using boost::system::error_code;
using Executor = asio::io_context::executor_type;

// Polling for longer than this would cost more than the wake-up that it saves.
constexpr auto kPollTime = std::chrono::microseconds(100);

/// Lets one thread at a time run a one-thread loop's tasks.
class TaskLock {
 public:
  explicit TaskLock(bool exclusive) : exclusive_(exclusive) {}

  /// Wraps `handler` for Asio, so that it runs under the lock and is allocated from the reserve.
  template <class Handler>
  auto bind(Handler handler) {
    return asio::bind_allocator(std::pmr::polymorphic_allocator<std::byte>(reserve()),
                                [this, handler = std::move(handler)](auto... results) {
                                  std::unique_lock lock(mutex_, std::defer_lock);
                                  if (exclusive_) lock.lock();
                                  const TaskScope in_task;
                                  handler(results...);
                                });
  }

  bool try_run(const Task& task) {
    if (TaskScope::depth > 0 || !exclusive_) return false;
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock || !accepts_callers_) return false;
    const TaskScope in_task;
    log_task_failure(attempt(task));
    return true;
  }

  /// Makes `try_run` fail from now on, because work that a caller starts needs the loop's own
  /// thread to finish it.
  void refuse_callers() {
    const std::scoped_lock lock(mutex_);
    accepts_callers_ = false;
  }

 private:
  const bool exclusive_;
  std::mutex mutex_;
  bool accepts_callers_ = true;
};

}  // namespace

struct Loop::LoopState {
  TaskLock task_lock;
  asio::io_context context;
  asio::executor_work_guard<Executor> work = asio::make_work_guard(context);
  ProcessMark process;
  std::vector<std::thread> threads;
  std::shared_mutex mutex;
  bool stopped = false;

  // These belong to the loop's own thread.
  Clock::time_point last_expected;
  bool polling = false;

  explicit LoopState(int count) : task_lock(count == 1), context(count) {}

  bool step() {
    if (!polling) return context.run_one() > 0;
    context.poll_one();
    polling = polling && Clock::now() < last_expected + kPollTime;
    return true;
  }

  void run() {
    for (bool more = true; more;) log_task_failure(attempt([&] { more = step(); }));
  }

  void enqueue(Task task) { asio::post(context, task_lock.bind(std::move(task))); }

  /// Calls `accept` unless the loop has stopped, and keeps it from stopping meanwhile.
  template <class Accept>
  bool unless_stopped(const Accept& accept) {
    if (process.inherited()) return false;
    const std::shared_lock lock(mutex);
    if (!stopped) accept();
    return !stopped;
  }
};

/// This replaces Asio's strand, which allocates in a destructor and so ends the process when the
/// heap has run out.
class Loop::Strand : public std::enable_shared_from_this<Strand> {
 public:
  explicit Strand(LoopState& loop) : loop_(loop) {}

  bool post(Task task) {
    return loop_.unless_stopped([&] {
      const std::scoped_lock lock(mutex_);
      tasks_.push_back(std::move(task));
      if (!scheduled_) schedule();
    });
  }

 private:
  void schedule() {
    loop_.enqueue([self = shared_from_this()] { self->run_one(); });
    scheduled_ = true;
  }

  void run_one() {
    std::unique_lock lock(mutex_);
    {
      const Task task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      log_task_failure(attempt(task));
    }
    lock.lock();
    scheduled_ = false;
    if (!tasks_.empty()) schedule();
  }

  LoopState& loop_;
  std::mutex mutex_;
  std::pmr::deque<Task> tasks_{reserve()};
  bool scheduled_ = false;
};

Loop::Loop(const std::string& name, int threads) : state_(make_process_bound<LoopState>(threads)) {
  reserve();  // This sets the reserve aside while there is still memory.
  state_->threads.reserve(threads);
  try {
    while (std::ssize(state_->threads) < threads) {
      state_->threads.push_back(start_task_thread(name, [state = state_.get()] { state->run(); }));
    }
  } catch (...) {
    stop();
    throw;
  }
}

bool Loop::post(Task task) {
  return state_->unless_stopped([&] { state_->enqueue(std::move(task)); });
}

bool Loop::try_run(const Task& task) { return !inherited() && state_->task_lock.try_run(task); }

void Loop::expect_more() {
  const auto now = Clock::now();
  state_->polling = now < std::exchange(state_->last_expected, now) + 2 * kPollTime;
}

std::function<bool(Task)> Loop::make_strand() {
  return [strand = std::make_shared<Strand>(*state_)](Task task) {
    return strand->post(std::move(task));
  };
}

std::shared_ptr<void> Loop::keep_running() {
  return std::make_shared<asio::executor_work_guard<Executor>>(state_->context.get_executor());
}

void Loop::stop() {
  if (inherited() || !state_->work.owns_work()) return;
  state_->task_lock.refuse_callers();
  state_->work.reset();
  for (std::thread& thread : state_->threads) thread.join();
  {
    const std::scoped_lock lock(state_->mutex);
    state_->stopped = true;
  }
  // A task that was accepted runs, even if it came just as the threads ended.
  state_->context.restart();
  state_->run();
}

bool Loop::inherited() const { return state_->process.inherited(); }

asio::io_context& Loop::context() { return state_->context; }

struct Timer::TimerState {
  asio::basic_waitable_timer<Clock, asio::wait_traits<Clock>, Executor> timer;
  TaskLock& task_lock;

  explicit TimerState(Loop& loop) : timer(loop.context()), task_lock(loop.state_->task_lock) {}
};

Timer::Timer(Loop& loop) : state_(make_recycled<TimerState>(loop)) {}

void Timer::start(Duration delay, Task task) {
  state_->timer.expires_after(delay);
  state_->timer.async_wait(state_->task_lock.bind([task = std::move(task)](error_code error) {
    if (!error) task();
  }));
}

void Timer::cancel() { state_->timer.cancel(); }

struct Watch::WatchState : std::enable_shared_from_this<WatchState> {
  using Stream = asio::posix::basic_stream_descriptor<Executor>;

  Stream stream;
  TaskLock& task_lock;
  bool reading = false;
  bool writing = false;

  explicit WatchState(Loop& loop) : stream(loop.context()), task_lock(loop.state_->task_lock) {}

  void await(Stream::wait_type kind, bool WatchState::* pending, Task task) {
    if (!stream.is_open() || std::exchange(this->*pending, true)) return;
    stream.async_wait(kind, task_lock.bind([self = shared_from_this(), pending,
                                            task = std::move(task)](error_code) {
      (*self).*pending = false;
      if (self->stream.is_open()) task();
    }));
  }
};

Watch::Watch(Loop& loop, Descriptor descriptor) : state_(std::make_shared<WatchState>(loop)) {
  ::fcntl(descriptor.get(), F_SETFL, ::fcntl(descriptor.get(), F_GETFL) | O_NONBLOCK);
  state_->stream.assign(descriptor.get());
  descriptor.release();
}

int Watch::descriptor() const { return state_->stream.native_handle(); }

bool Watch::is_open() const { return state_->stream.is_open(); }

void Watch::when_readable(Task task) {
  state_->await(WatchState::Stream::wait_read, &WatchState::reading, std::move(task));
}

void Watch::when_writable(Task task) {
  state_->await(WatchState::Stream::wait_write, &WatchState::writing, std::move(task));
}

void Watch::close() {
  if (!is_open()) return;
  ::shutdown(descriptor(), SHUT_RDWR);
  error_code ignored;
  state_->stream.close(ignored);
}

}  // namespace towline
