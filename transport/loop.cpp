#include <boost/asio/bind_allocator.hpp>
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/posix/stream_descriptor.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/strand.hpp>
#include <fcntl.h>
#include <pthread.h>
#include <sys/socket.h>

#include <csignal>
#include <shared_mutex>
#include <thread>
#include <utility>
#include <vector>

#include <towline/common/error.hpp>
#include <towline/common/log.hpp>
#include <towline/common/process.hpp>
#include <towline/common/recycler.hpp>
#include <towline/transport/loop.hpp>

namespace towline {
namespace {

namespace asio = boost::asio;
using boost::system::error_code;
using Executor = asio::io_context::executor_type;

template <class Handler>
auto recycled(Handler handler) {
  return asio::bind_allocator(std::pmr::polymorphic_allocator<std::byte>(recycler()),
                              std::move(handler));
}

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
  asio::io_context context;
  asio::executor_work_guard<asio::io_context::executor_type> work = asio::make_work_guard(context);
  ProcessMark process;
  std::vector<std::thread> threads;
  std::shared_mutex mutex;
  bool stopped = false;

  explicit State(int count) : context(count) {}

  void run() {
    while (true) {
      const Status status = attempt([&] { context.run(); });
      if (status.ok()) return;
      warn(status.within("a transport task failed").message());
    }
  }

  template <class Executor>
  bool post(Executor& executor, Task task) {
    if (process.inherited()) return false;
    const std::shared_lock lock(mutex);
    if (!stopped) asio::post(executor, recycled(std::move(task)));
    return !stopped;
  }
};

Loop::Loop(const std::string& name, int threads) : state_(std::make_unique<State>(threads)) {
  const SignalBlock block;
  try {
    for (int i = 0; i < threads; ++i) {
      state_->threads.emplace_back([state = state_.get(), name] {
        ::pthread_setname_np(::pthread_self(), name.c_str());
        state->run();
      });
    }
  } catch (const std::system_error& error) {
    stop();
    throw ResourceError("cannot start a thread: ", error.what());
  }
}

Loop::~Loop() {
  if (inherited()) {
    // Destroying it would join threads that are not here, and unhook the parent's descriptors.
    [[maybe_unused]] const State* leaked = state_.release();
  } else {
    stop();
  }
}

bool Loop::post(Task task) { return state_->post(state_->context, std::move(task)); }

std::function<bool(Task)> Loop::make_strand() {
  return [state = state_.get(), strand = asio::make_strand(state_->context)](Task task) {
    return state->post(strand, std::move(task));
  };
}

void Loop::stop() {
  if (!state_->work.owns_work()) return;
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

  explicit State(Loop& loop) : timer(loop.context()) {}
};

Timer::Timer(Loop& loop) : state_(make_recycled<State>(loop)) {}

Timer::~Timer() = default;

void Timer::start(Duration delay, Task task) {
  state_->timer.expires_after(delay);
  state_->timer.async_wait(recycled([task = std::move(task)](error_code error) {
    if (!error) task();
  }));
}

void Timer::cancel() { state_->timer.cancel(); }

struct Watch::State : std::enable_shared_from_this<State> {
  using Stream = asio::posix::basic_stream_descriptor<Executor>;

  Stream stream;
  bool reading = false;
  bool writing = false;

  explicit State(Loop& loop) : stream(loop.context()) {}

  void await(Stream::wait_type kind, bool State::* pending, Task task) {
    if (!stream.is_open() || std::exchange(this->*pending, true)) return;
    stream.async_wait(
        kind, recycled([self = shared_from_this(), pending, task = std::move(task)](error_code) {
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
