#include <boost/asio/bind_allocator.hpp>
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/posix/stream_descriptor.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <fcntl.h>
#include <pthread.h>
#include <sys/socket.h>

#include <csignal>
#include <deque>
#include <mutex>
#include <shared_mutex>
#include <thread>
#include <utility>
#include <vector>

#include <towline/common/background.hpp>
#include <towline/common/error.hpp>
#include <towline/common/log.hpp>
#include <towline/common/process.hpp>
#include <towline/common/recycler.hpp>
#include <towline/transport/io/loop.hpp>

namespace towline {
namespace {

namespace asio = boost::asio;
using boost::system::error_code;
using Executor = asio::io_context::executor_type;

// Polling for longer than this would cost more than the wake-up that it saves.
constexpr auto kLinger = std::chrono::microseconds(100);

void report(const Status& outcome) {
  if (outcome.ok()) return;
  static_cast<void>(attempt([&] { warn(outcome.within("a transport task failed").message()); }));
}

/// Lets one thread at a time run a one-thread loop's tasks.
class Turn {
 public:
  explicit Turn(bool exclusive) : exclusive_(exclusive) {}

  /// `handler`, as Asio should be given it.
  template <class Handler>
  auto bind(Handler handler) {
    return asio::bind_allocator(std::pmr::polymorphic_allocator<std::byte>(reserve()),
                                [this, handler = std::move(handler)](auto... results) {
                                  std::unique_lock lock(mutex_, std::defer_lock);
                                  if (exclusive_) lock.lock();
                                  const Inside inside;
                                  handler(results...);
                                });
  }

  bool try_run(const Task& task) {
    if (Inside::depth > 0 || !exclusive_) return false;
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock || !lendable_) return false;
    const Inside inside;
    report(attempt(task));
    return true;
  }

  /// What a borrower starts needs the loop's own thread to finish it.
  void stop_lending() {
    const std::scoped_lock lock(mutex_);
    lendable_ = false;
  }

 private:
  struct Inside {
    static inline thread_local int depth = 0;

    Inside() { ++depth; }
    Inside(const Inside&) = delete;
    Inside& operator=(const Inside&) = delete;
    ~Inside() { --depth; }
  };

  const bool exclusive_;
  std::mutex mutex_;
  bool lendable_ = true;
};

/// Threads that start while it lives leave the host program's signals to the host program.
class SignalBlock {
 public:
  SignalBlock() {
    sigset_t blocked;
    sigfillset(&blocked);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGPROF}) sigdelset(&blocked, fault);
    ::pthread_sigmask(SIG_BLOCK, &blocked, &before_);
  }
  SignalBlock(const SignalBlock&) = delete;
  SignalBlock& operator=(const SignalBlock&) = delete;
  ~SignalBlock() { ::pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_{};
};

}  // namespace

struct Loop::State {
  Turn turn;
  asio::io_context context;
  asio::executor_work_guard<asio::io_context::executor_type> work = asio::make_work_guard(context);
  ProcessMark process;
  std::vector<std::thread> threads;
  std::shared_mutex mutex;
  bool stopped = false;

  // These belong to the loop's own thread.
  Clock::time_point last_expected;
  bool lingers = false;

  explicit State(int count) : turn(count == 1), context(count) {}

  bool step() {
    if (!lingers) return context.run_one() > 0;
    context.poll_one();
    lingers = lingers && Clock::now() < last_expected + kLinger;
    return true;
  }

  void run() {
    while (true) {
      const Status status = attempt([&] {
        while (step()) {
        }
      });
      if (status.ok()) return;
      report(status);
    }
  }

  void enqueue(Task task) { asio::post(context, turn.bind(std::move(task))); }

  /// Calls `accept` unless the loop has stopped, and keeps it from stopping meanwhile.
  template <class Accept>
  bool unless_stopped(const Accept& accept) {
    if (process.inherited()) return false;
    const std::shared_lock lock(mutex);
    if (!stopped) accept();
    return !stopped;
  }
};

/// Asio's own strand calls the heap from a destructor, and so ends the process if that fails.
class Loop::Strand : public std::enable_shared_from_this<Strand> {
 public:
  explicit Strand(State& loop) : loop_(loop) {}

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
      report(attempt(task));
    }
    lock.lock();
    scheduled_ = false;
    if (!tasks_.empty()) schedule();
  }

  State& loop_;
  std::mutex mutex_;
  std::pmr::deque<Task> tasks_{reserve()};
  bool scheduled_ = false;
};

Loop::Loop(const std::string& name, int threads) : state_(make_process_bound<State>(threads)) {
  reserve();  // It is set aside while there is memory.
  const SignalBlock block;
  try {
    for (int i = 0; i < threads; ++i) {
      state_->threads.emplace_back([state = state_.get(), name] {
        ::pthread_setname_np(::pthread_self(), name.c_str());
        forbid_slow_frees();
        state->run();
      });
    }
  } catch (const std::system_error& error) {
    stop();
    throw ResourceError("cannot start a thread: ", error.what());
  } catch (const std::bad_alloc&) {
    stop();
    throw;
  }
}

Loop::~Loop() {
  if (!inherited()) stop();
}

bool Loop::post(Task task) {
  return state_->unless_stopped([&] { state_->enqueue(std::move(task)); });
}

bool Loop::try_run(const Task& task) { return !inherited() && state_->turn.try_run(task); }

void Loop::expect_more() {
  const auto now = Clock::now();
  state_->lingers = now < std::exchange(state_->last_expected, now) + 2 * kLinger;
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
  if (!state_->work.owns_work()) return;
  state_->turn.stop_lending();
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

struct Timer::State {
  asio::basic_waitable_timer<Clock, asio::wait_traits<Clock>, Executor> timer;
  Turn& turn;

  explicit State(Loop& loop) : timer(loop.context()), turn(loop.state_->turn) {}
};

Timer::Timer(Loop& loop) : state_(make_recycled<State>(loop)) {}

Timer::~Timer() = default;

void Timer::start(Duration delay, Task task) {
  state_->timer.expires_after(delay);
  state_->timer.async_wait(state_->turn.bind([task = std::move(task)](error_code error) {
    if (!error) task();
  }));
}

void Timer::cancel() { state_->timer.cancel(); }

struct Watch::State : std::enable_shared_from_this<State> {
  using Stream = asio::posix::basic_stream_descriptor<Executor>;

  Stream stream;
  Turn& turn;
  bool reading = false;
  bool writing = false;

  explicit State(Loop& loop) : stream(loop.context()), turn(loop.state_->turn) {}

  void await(Stream::wait_type kind, bool State::* pending, Task task) {
    if (!stream.is_open() || std::exchange(this->*pending, true)) return;
    stream.async_wait(
        kind, turn.bind([self = shared_from_this(), pending, task = std::move(task)](error_code) {
          (*self).*pending = false;
          if (self->stream.is_open()) task();
        }));
  }
};

Watch::Watch(Loop& loop, Descriptor descriptor) : state_(std::make_shared<State>(loop)) {
  ::fcntl(descriptor.get(), F_SETFL, ::fcntl(descriptor.get(), F_GETFL) | O_NONBLOCK);
  state_->stream.assign(descriptor.get());
  descriptor.release();
}

Watch::~Watch() = default;

int Watch::descriptor() const { return state_->stream.native_handle(); }

bool Watch::is_open() const { return state_->stream.is_open(); }

void Watch::when_readable(Task task) {
  state_->await(State::Stream::wait_read, &State::reading, std::move(task));
}

void Watch::when_writable(Task task) {
  state_->await(State::Stream::wait_write, &State::writing, std::move(task));
}

void Watch::close() {
  if (!is_open()) return;
  ::shutdown(descriptor(), SHUT_RDWR);
  error_code ignored;
  state_->stream.close(ignored);
}

}  // namespace towline
